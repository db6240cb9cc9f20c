%% import "reductions.metal" as reductions
{{ reductions.place(cover, tiles) }}
if (column >= {{ channels }} || thread_row >= {{ cover.down }}) return;

{{ affine }}
float centre[{{ cover.lanes }}];
KILN_EACH(e, {{ cover.lanes }}) {
  const kiln_index segment = kiln_index(image) * {{ groups }} + (column + e) / {{ channels // groups }};
  centre[e] = {{ statistics }}[2 * segment];
  gain[e] *= {{ statistics }}[2 * segment + 1];
}

const int first_row = block * {{ steps * cover.down }};
const int block_rows = metal::min({{ steps * cover.down }}, rows - first_row);
_Pragma("clang loop unroll_count(4)")
for (int r = thread_row; r < block_rows; r += {{ cover.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  {{ operand }}
  float y[{{ cover.lanes }}]; KILN_EACH(e, {{ cover.lanes }}) y[e] = (x[e] - centre[e]) * gain[e] + shift[e];
  {{ epilogue }}
}
