%% import "reductions.metal" as reductions
const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const kiln_index vectors = kiln_index(rows) * {{ columns }};
const kiln_index first = kiln_index(job % blocks) * {{ threads * steps }} + worker;

float statistic[1];
kiln_clear(statistic);
_Pragma("clang loop unroll_count(4)")
for (int turn = 0; turn < {{ steps }}; ++turn) {
  const kiln_index item = metal::min(first + turn * {{ threads }}, vectors - 1);
  const kiln_index row = kiln_index(job / blocks) * rows + item / {{ columns }};
  const int column = int(item % {{ columns }}) * {{ lanes }};
  {{ operand }}
  KILN_EACH(e, {{ lanes }}) {
    const float seen[1] = {x[e]};
    kiln_merge(statistic, seen);
  }
}
{{ reductions.merge_team(threads, threads) }}
if (worker == 0) {{ peaks }}[job] = statistic[0];
