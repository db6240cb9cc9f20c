%% import "reductions.metal" as reductions
{# The end of the tensor was written last and is still in cache; so then is its start, for pass two. #}
{{ reductions.place(cover, tiles, backwards=true) }}
const bool active = column < {{ channels }} && thread_row < {{ cover.down }};
const int first_row = block * steps * {{ cover.down }};
const int block_rows = active ? metal::min(steps * {{ cover.down }}, rows - first_row) : 0;

{{ reductions.start_moments(cover, unit) }}
_Pragma("clang loop unroll_count(4)")
for (int r = thread_row; r < block_rows; r += {{ cover.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  {{ prologue }}
  {{ reductions.observe(cover, unit) | trim }}
}

threadgroup float scratch[{{ 3 * threads * cover.lanes // unit }}];
{{ reductions.merge_columns(cover, unit, threads, "scratch") }}
if (active && thread_row == 0) {
  {{ reductions.write_moments(partials, cover, unit, channels, "column", "block", "blocks") | trim }}
}
