%% import "reductions.metal" as reductions
{# The end of the tensor was written last and is still in cache; so then is its start, for pass two. #}
{{ reductions.place(sweep, tiles, backwards=true) }}
const bool active = column < {{ channels }} && sweep_row < {{ sweep.down }};
const int first_row = block * steps * {{ sweep.down }};
const int block_rows = active ? metal::min(steps * {{ sweep.down }}, rows - first_row) : 0;

{{ reductions.start_moments(sweep, unit) }}
_Pragma("clang loop unroll_count(4)")
for (int r = sweep_row; r < block_rows; r += {{ sweep.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  {{ prologue }}
  {{ reductions.observe(sweep, unit) | trim }}
}

threadgroup float scratch[{{ 3 * threads * sweep.lanes // unit }}];
{{ reductions.merge_columns(sweep, unit, threads, "scratch") }}
if (active && sweep_row == 0) {
  {{ reductions.write_moments(partials, sweep, unit, channels, "column", "block", "blocks") | trim }}
}
