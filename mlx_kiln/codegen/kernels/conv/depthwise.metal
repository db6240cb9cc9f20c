%% import "totals.metal" as totals
%% set lanes = cover.lanes
{{ totals.place(cover, columns) }}
%% if partials
{{ totals.start(lanes) }}
%% endif
const int run = block * {{ cover.down }} + thread_row;
if (image < images && run < runs) {
  const int at_x = run % runs_across * {{ own }}, line = run / runs_across;
  const int at_y = line % results_y;
  const int plane = int(image) * planes + line / results_y;
  %% if is_volume
  const int at_image = plane / results_z, at_z = plane % results_z;
  %% else
  const int at_image = plane, at_z = 0;
  %% endif
  float sums[{{ own }}][{{ lanes }}];
  KILN_EACH(i, {{ own }}) KILN_EACH(e, {{ lanes }}) sums[i][e] = 0.0f;

  _Pragma("clang loop unroll_count(1)")
  for (int tap = 0; tap < {{ depth.taps * height.taps }}; ++tap) {
    const int inner_z = at_z * {{ strides[0] }} - low_z + tap / {{ height.taps }} * {{ gaps[0] }};
    const int inner_y = at_y * {{ strides[1] }} - low_y + tap % {{ height.taps }} * {{ gaps[1] }};
    if (uint(inner_z) >= uint(size_z) || uint(inner_y) >= uint(size_y)) continue;
    float weights[{{ width.taps }}][{{ lanes }}];
    KILN_EACH(dx, {{ width.taps }}) {
      const int product = tap * {{ width.taps }} + dx;
      {{ weights }}
      KILN_EACH(e, {{ lanes }}) weights[dx][e] = weight[e];
    }
    // Each element of the line is read once, for all the windows that cover it.
    KILN_EACH(along, {{ (own - 1) * strides[2] + width.taps }}) {
      const int outer_x = at_x * {{ strides[2] }} - low_x + along;
      const int inner_x = metal::clamp(outer_x, 0, size_x - 1);
      {{ gather }}
      KILN_EACH(e, {{ lanes }}) x[e] = inner_x == outer_x ? x[e] : 0.0f;
      KILN_EACH(i, {{ own }}) KILN_EACH(dx, {{ width.taps }}) if (i * {{ strides[2] }} + dx == along) {
        KILN_EACH(e, {{ lanes }}) sums[i][e] += weights[dx][e] * x[e];
      }
    }
  }

  KILN_EACH(i, {{ own }}) if (at_x + i < results_x) {
    float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = sums[i][e];
    {{ epilogue }}
    %% if partials
    {{ totals.observe(lanes) | trim }}
    %% endif
  }
}
%% if partials
%% call totals.finish(cover, threads)
{{ partials }}
%% endcall
%% endif
