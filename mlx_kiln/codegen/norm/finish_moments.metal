%% import "reductions.metal" as reductions
const int worker = int(thread_position_in_threadgroup.x);
const kiln_index segment = kiln_index(threadgroup_position_in_grid.x);

float statistic[3];
kiln_clear(statistic);
_Pragma("clang loop unroll_count(4)")
for (int part = worker; part < count; part += {{ threads }}) {
  float other[3];
  KILN_EACH(f, 3) other[f] = {{ partials }}[(segment * count + part) * 3 + f];
  kiln_merge(statistic, other);
}
{{ reductions.merge_team(threads, threads) }}
if (worker == 0) {
  %% if eps is none
  KILN_EACH(f, 3) {{ statistics }}[3 * segment + f] = statistic[f];
  %% else
  {{ statistics }}[2 * segment] = statistic[1];
  {{ statistics }}[2 * segment + 1] = metal::precise::rsqrt(kiln_variance(statistic) + {{ eps | literal }});
  %% endif
}
