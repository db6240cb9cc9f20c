%% import "reductions.metal" as reductions
{# A team of threads takes one segment: `rows` rows of `width` channels. #}
{# Where groups are narrower than a vector, a segment is a `bundle` of as many as fill one. #}
{# If a thread has few vectors, it keeps them in registers, and does not read them again. #}
%% set unit = lanes // bundle
%% macro each_vector()
%% if kept
KILN_EACH(own, {{ kept }}) if (own < {{ kept - 1 }} || worker % {{ team }} + own * {{ team }} < vectors) {
  const int item = worker % {{ team }} + own * {{ team }};
%% else
_Pragma("clang loop unroll_count({{ in_flight }})")
for (kiln_index item = worker % {{ team }}; item < vectors; item += {{ team }}) {
%% endif
  %% if op == "group_norm"
  const kiln_index row = image * rows + item / {{ width // lanes }};
  const int column = int(segment % {{ groups }}) * {{ width }} + int(item % {{ width // lanes }}) * {{ lanes }};
  %% else
  const kiln_index row = segment;
  const int column = int(item) * {{ lanes }};
  %% endif
  {{ caller() | trim }}
}
%% endmacro
const int worker = int(thread_position_in_threadgroup.x);
// A team past the end repeats the last segment, so that no load waits behind a branch.
const kiln_index wanted = kiln_index(threadgroup_position_in_grid.x) * {{ threads // team }} + worker / {{ team }};
const kiln_index segment = metal::min(wanted, kiln_index(images) * {{ groups }} - 1), image = segment / {{ groups }};
const kiln_index vectors = {{ "kiln_index(rows) * " if op == "group_norm" }}{{ width // lanes }};

%% if bundle > 1
float statistic[{{ bundle }}][KILN_FIELDS];
KILN_EACH(u, {{ bundle }}) kiln_clear(statistic[u]);
%% else
float statistic[KILN_FIELDS];
kiln_clear(statistic);
%% endif
%% if kept
float kept[{{ kept }}][{{ lanes }}];
%% endif
%% call each_vector()
{{ prologue }}
%% if kept
KILN_EACH(e, {{ lanes }}) kept[own][e] = x[e];
%% endif
%% if bundle > 1
KILN_EACH(u, {{ bundle }}) kiln_observe<{{ unit }}>(statistic[u], x, u * {{ unit }});
%% else
kiln_observe<{{ lanes }}>(statistic, x, 0);
%% endif
%% endcall
{{ reductions.merge_team(team, threads, bundle) }}
%% if bundle > 1
float factors[{{ bundle }}];
KILN_EACH(u, {{ bundle }}) factors[u] = metal::precise::rsqrt(kiln_variance(statistic[u]) + {{ eps | literal }});
%% set normal = "(x[e] - statistic[e / %d][1]) * factors[e / %d] * gain[e] + shift[e]" % (unit, unit)
%% elif op == "softmax"
const float factor = metal::precise::divide(1.0f, statistic[1]);
%% set normal = "metal::fast::exp(x[e] - statistic[0]) * factor"
%% elif op == "rms_norm"
const float mean_square = kiln_variance(statistic) + statistic[1] * statistic[1];
const float factor = metal::precise::rsqrt(mean_square + {{ eps | literal }});
%% set normal = "x[e] * factor * gain[e]"
%% elif op == "l2_norm"
const float span = metal::precise::sqrt(statistic[2] + statistic[0] * statistic[1] * statistic[1]);
const float factor = metal::precise::divide(1.0f, kiln_maximum(span, {{ eps | literal }}));
%% set normal = "x[e] * factor * gain[e]"
%% else
const float factor = metal::precise::rsqrt(kiln_variance(statistic) + {{ eps | literal }});
%% set normal = "(x[e] - statistic[1]) * factor * gain[e] + shift[e]"
%% endif
%% call each_vector()
%% if kept
float x[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) x[e] = kept[own][e];
%% else
{{ operand }}
%% endif
{{ affine }}
float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = {{ normal }};
{{ epilogue }}
%% endcall
