%% import "reductions.metal" as reductions
{{ reductions.place(cover, tiles, backwards=true) }}
const bool active = column < {{ channels }} && thread_row < {{ cover.down }};
const int first_row = block * steps * {{ cover.down }};
const int block_rows = metal::min(steps * {{ cover.down }}, rows - first_row);

{{ reductions.start_moments(cover, 1) }}
if (active) {
  {{ centre }}
  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < block_rows; r += {{ cover.down }}) {
    const kiln_index row = kiln_index(image) * rows + first_row + r;
    {{ cotangent }}
    {{ operand }}
    KILN_EACH(e, {{ cover.lanes }}) { moments[e][0] += dy[e]; moments[e][1] += dy[e] * (x[e] - centre[e]); }
  }
}

threadgroup float scratch[{{ 3 * threads * cover.lanes }}];
{{ reductions.merge_columns(cover, 1, threads, "scratch") }}
if (active && thread_row == 0) {
  {{ reductions.write_moments(partials, cover, 1, channels, "column", "block", "blocks") | trim }}
}
