%% import "reductions.metal" as reductions
{{ reductions.place(sweep, tiles) }}
if (column >= {{ channels }} || sweep_row >= {{ sweep.down }}) return;

{{ affine }}
float centre[{{ sweep.lanes }}];
KILN_EACH(e, {{ sweep.lanes }}) {
  const kiln_index segment = kiln_index(image) * {{ groups }} + (column + e) / {{ channels // groups }};
  centre[e] = {{ statistics }}[2 * segment];
  gain[e] *= {{ statistics }}[2 * segment + 1];
}

const int first_row = block * {{ steps * sweep.down }};
const int block_rows = metal::min({{ steps * sweep.down }}, rows - first_row);
_Pragma("clang loop unroll_count(4)")
for (int r = sweep_row; r < block_rows; r += {{ sweep.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  {{ operand }}
  float y[{{ sweep.lanes }}]; KILN_EACH(e, {{ sweep.lanes }}) y[e] = (x[e] - centre[e]) * gain[e] + shift[e];
  {{ epilogue }}
}
