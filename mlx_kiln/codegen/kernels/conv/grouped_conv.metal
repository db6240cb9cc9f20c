%% include "own_rows.metal"

int origin[{{ own_rows }}][{{ window | length + 1 }}];
float sums[{{ own_rows }}][{{ lanes }}];
KILN_EACH(i, {{ own_rows }}) {
  const kiln_index row = first_row + metal::min(i, rows - 1);
  {{ origin }}
  KILN_EACH(e, {{ lanes }}) sums[i][e] = 0.0f;
}
const int first_input = column / {{ group_outputs }} * {{ group_inputs }};
int product = 0;
%% for taps in window
for (int tap{{ loop.index0 }} = 0; tap{{ loop.index0 }} < {{ taps }}; ++tap{{ loop.index0 }})
%% endfor
for (int c = first_input; c < first_input + {{ group_inputs }}; ++c, ++product) {
  {{ weights }}
  KILN_EACH(i, {{ own_rows }}) {
    float staged[{{ read_lanes }}]; KILN_EACH(e, {{ read_lanes }}) staged[e] = 0.0f;
    {{ gather }}
    KILN_EACH(e, {{ lanes }}) sums[i][e] += weight[e] * staged[{{ "e" if read_lanes > 1 else 0 }}];
  }
}
KILN_EACH(i, {{ own_rows }}) if (i < rows) {
  const kiln_index row = first_row + i;
  float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = sums[i][e];
  {{ epilogue }}
}
