%% macro merge_lanes(count, each, own)
for (int reach = 1; reach < {{ count }}; reach *= 2) {{ each }}{
  float other[KILN_FIELDS];
  KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor({{ own }}[f], ushort(reach));
  kiln_merge({{ own }}, other);
}
%% endmacro

{# Leaves every thread of each run of `team` threads with the merge of the run's `statistic`s. #}
{# With a `bundle` above 1, that is an array of them, and each is merged apart from the others. #}
%% macro merge_team(team, threads, bundle=1)
%% set each, own = ("KILN_EACH(u, %d) " % bundle, "statistic[u]") if bundle > 1 else ("", "statistic")
%% set start = "u * %d * KILN_FIELDS + " % (threads // 32) if bundle > 1 else ""
%% if team > 1
{{ merge_lanes([team, 32] | min, each, own) | trim }}
%% endif
%% if team > 32
threadgroup float by_simdgroup[{{ bundle * threads // 32 }} * KILN_FIELDS];
if (worker % 32 == 0) {
  {{ each }}KILN_EACH(f, KILN_FIELDS) by_simdgroup[{{ start }}worker / 32 * KILN_FIELDS + f] = {{ own }}[f];
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const int own_part = worker / {{ team }} * {{ team // 32 }} + worker % {{ team // 32 }};
{{ each }}KILN_EACH(f, KILN_FIELDS) {{ own }}[f] = by_simdgroup[{{ start }}own_part * KILN_FIELDS + f];
{{ merge_lanes(team // 32, each, own) | trim }}
%% endif
%% endmacro

{# What a norm with no mean multiplies a row by, given the sum of its `squares`. #}
%% macro row_factor(norm, eps, channels)
%% if norm == "l2_norm"
metal::precise::divide(1.0f, kiln_maximum(metal::precise::sqrt(squares), {{ eps | literal }}))
%% else
metal::precise::rsqrt(squares * {{ (1 / channels) | literal }} + {{ eps | literal }})
%% endif
%% endmacro

{# A thread's running moments: one for each `unit` channels of its vector. #}
%% macro start_moments(cover, unit)
float moments[{{ cover.lanes // unit }}][3];
KILN_EACH(u, {{ cover.lanes // unit }}) kiln_clear(moments[u]);
%% endmacro

%% macro observe(cover, unit)
KILN_EACH(u, {{ cover.lanes // unit }}) kiln_observe<{{ unit }}>(moments[u], x, u * {{ unit }});
%% endmacro

{# A short run of rows costs less as sums around its first, which lies near enough to its mean. #}
%% macro start_run(cover, unit)
float count = 0.0f, around[{{ cover.lanes // unit }}][3];
KILN_EACH(u, {{ cover.lanes // unit }}) kiln_clear(around[u]);
%% endmacro

%% macro extend_run(cover, unit)
KILN_EACH(u, {{ cover.lanes // unit }}) kiln_add_around<{{ unit }}>(around[u], x, u * {{ unit }}, count == 0.0f);
count += {{ unit }}.0f;
%% endmacro

%% macro end_run(cover, unit)
KILN_EACH(u, {{ cover.lanes // unit }}) kiln_merge_around(moments[u], around[u], count);
%% endmacro

{# Merges down each column of threads, into the threads whose `thread_row` is 0. #}
%% macro merge_columns(cover, unit, threads, scratch, name="moments", fields=3)
%% set units = cover.lanes // unit
for (int left = {{ cover.down }}; left > 1; left = (left + 1) / 2) {
  const int kept = (left + 1) / 2;
  if (thread_row >= kept && thread_row < left) {
    KILN_EACH(f, {{ fields * units }}) {{ scratch }}[f * {{ threads }} + worker] = {{ name }}[f / {{ fields }}][f % {{ fields }}];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (thread_row + kept < left) {
    const int partner = worker + kept * {{ cover.across }};
    KILN_EACH(u, {{ units }}) {
      float other[{{ fields }}];
      KILN_EACH(f, {{ fields }}) other[f] = {{ scratch }}[({{ fields }} * u + f) * {{ threads }} + partner];
      kiln_merge({{ name }}[u], other);
    }
  }
}
%% endmacro

{# The layout is [image, unit, block, field], so that a group's partials are one run. #}
%% macro write_moments(partials, cover, unit, channels, channel, block, blocks)
KILN_EACH(u, {{ cover.lanes // unit }}) {
  const kiln_index series = kiln_index(image) * {{ channels // unit }} + {{ channel }} / {{ unit }} + u;
  KILN_EACH(f, 3) {{ partials }}[(series * {{ blocks }} + {{ block }}) * 3 + f] = moments[u][f];
}
%% endmacro

{# Finds a threadgroup's image, block of rows and tile of columns, and a thread's place in them. #}
%% macro place(cover, tiles, backwards=false)
const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const int image = job / {{ tiles }} / blocks;
const int block = {{ "blocks - 1 - " if backwards }}job / {{ tiles }} % blocks;
const int first_column = job % {{ tiles }} * {{ cover.across * cover.lanes }};
const int column = first_column + worker % {{ cover.across }} * {{ cover.lanes }};
const int thread_row = worker / {{ cover.across }};
%% endmacro

{# Merges a convolution's moments down its columns, and writes them. Each of its `phases` is a part. #}
{# A few neighbouring threads share each `unit`, so that one barrier serves, and no thread merges much. #}
%% macro store_moments(partials, cover, unit, threads, scratch, phases, outputs, channels)
%% set units = cover.lanes // unit
%% set series = cover.across * units
%% set team = 2 ** (([32, cover.down, [1, threads // series] | max] | min).bit_length() - 1)
KILN_EACH(f, {{ 3 * units }}) {{ scratch }}[f * {{ threads }} + worker] = moments[f / 3][f % 3];
threadgroup_barrier(mem_flags::mem_threadgroup);
KILN_EACH(turn, {{ (series * team + threads - 1) // threads }}) {
  const int own = (turn * {{ threads }} + worker) / {{ team }};
  const int giver = own % {{ cover.across }}, u = metal::min(own / {{ cover.across }}, {{ units - 1 }});
  float merged[3];
  kiln_clear(merged);
  for (int r = worker % {{ team }}; r < {{ cover.down }}; r += {{ team }}) {
    float other[3];
    KILN_EACH(f, 3) other[f] = {{ scratch }}[(3 * u + f) * {{ threads }} + r * {{ cover.across }} + giver];
    kiln_merge(merged, other);
  }
  {{ merge_lanes(team, "", "merged") | trim }}
  const int output = first_column + giver * {{ cover.lanes }} + u * {{ unit }};
  if (own < {{ series }} && worker % {{ team }} == 0 && output < {{ outputs }}) {
    const kiln_index of_unit = kiln_index(image) * {{ channels // unit }} + output % {{ channels }} / {{ unit }};
    KILN_EACH(f, 3) {{ partials }}[((of_unit * blocks + block) * {{ phases }} + output / {{ channels }}) * 3 + f] = merged[f];
  }
}
%% endmacro
