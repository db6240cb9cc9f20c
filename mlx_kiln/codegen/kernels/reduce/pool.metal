%% import "totals.metal" as totals
%% set work
{{ totals.start(lanes) }}
int origin[1][{{ window | length + 1 }}];
KILN_EACH(i, 1) {
  {{ origin }}
  const int c = column;
  %% for taps in window
  {{ "KILN_UNROLL " if loop.last and taps <= 7 }}for (int tap{{ loop.index0 }} = 0; tap{{ loop.index0 }} < {{ taps }}; ++tap{{ loop.index0 }})
  %% endfor
  {
    {{ gather }}
    {{ totals.observe(lanes) | trim }}
  }
}
float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = totals[e][0]{{ " * " ~ (1 / count) | literal if how == "mean" }};
{{ epilogue }}
%% endset
%% include "elementwise.metal"
