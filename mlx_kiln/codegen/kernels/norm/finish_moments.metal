%% import "reductions.metal" as reductions
const int worker = int(thread_position_in_threadgroup.x);
const kiln_index segment = kiln_index(threadgroup_position_in_grid.x);

float statistic[3];
kiln_clear(statistic);
_Pragma("clang loop unroll_count(8)")
for (int part = worker; part < count; part += {{ threads }}) {
  float other[3];
  KILN_EACH(f, 3) other[f] = {{ partials }}[(segment * count + part) * 3 + f];
  kiln_merge(statistic, other);
}
{{ reductions.merge_team(threads, threads) }}
%% if op == "moments"
if (worker == 0) {
  KILN_EACH(f, 3) {{ statistics }}[3 * segment + f] = statistic[f];
}
%% else
const float factor = metal::precise::rsqrt(kiln_variance(statistic) + {{ eps | literal }});
%% endif
%% if op == "group_norm"
if (worker == 0) {
  {{ statistics }}[2 * segment] = statistic[1];
  {{ statistics }}[2 * segment + 1] = factor;
}
%% elif op == "norm_factors"
for (int own = worker; own < {{ width }}; own += {{ threads }}) {
  const int column = int(segment % {{ groups }}) * {{ width }} + own;
  {{ affine }}
  {{ statistics }}[segment * {{ width }} + own] = statistic[1];
  {{ statistics }}[(segments + segment) * {{ width }} + own] = gain[0] * factor;
}
%% endif
