{# One loop for each axis. Rows are innermost, so that their loads are in flight together. #}
%% macro summed(depth)
%% set innermost = depth + 1 == terms | length
float sum{{ depth }}[{{ own_rows }}][{{ lanes }}];
KILN_EACH(r, {{ own_rows }}) KILN_EACH(e, {{ lanes }}) sum{{ depth }}[r][e] = -0.0f;
{{ "KILN_UNROLL " if unrolled }}for (int tap{{ depth }} = 0; tap{{ depth }} < {{ taps[depth] }}; ++tap{{ depth }}) {
  %% if not innermost
  {{ summed(depth + 1) | trim }}
  %% endif
  KILN_EACH(r, {{ own_rows }}) {
    const kiln_index row = first_row + metal::min(r, rows - 1);
    {{ terms[depth] }}
    KILN_EACH(e, {{ lanes }}) sum{{ depth }}[r][e] += weight * {{ "x[e]" if innermost else "sum%d[r][e]" % (depth + 1) }};
  }
}
%% endmacro
%% include "own_rows.metal"

{{ summed(0) }}
KILN_EACH(r, {{ own_rows }}) if (r < rows) {
  const kiln_index row = first_row + r;
  float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = sum0[r][e];
  {{ epilogue }}
}
