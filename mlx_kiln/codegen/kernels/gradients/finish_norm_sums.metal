%% import "reductions.metal" as reductions
{# A threadgroup has one group of one image, and each `team` of its threads one channel at a time. #}
%% set channels = groups * width
const int worker = int(thread_position_in_threadgroup.x);
const int image = int(threadgroup_position_in_grid.x) / {{ groups }};
const int first_column = int(threadgroup_position_in_grid.x) % {{ groups }} * {{ width }};
const kiln_index plane = kiln_index(images) * {{ channels }}, start = kiln_index(image) * {{ channels }};

float statistic[3];
kiln_clear(statistic);
for (int done = 0; done < {{ width }}; done += {{ threads // team }}) {
  const int own = done + worker / {{ team }}, column = first_column + own;
  float total[3];
  {
    float statistic[3];
    kiln_clear(statistic);
    _Pragma("clang loop unroll_count(8)")
    for (int part = worker % {{ team }}; part < (own < {{ width }} ? blocks : 0); part += {{ team }}) {
      KILN_EACH(f, 2) statistic[f] += {{ partials }}[((start + column) * blocks + part) * 3 + f];
    }
    {{ reductions.merge_team(team, threads) | trim }}
    KILN_EACH(f, 3) total[f] = statistic[f];
  }
  if (own < {{ width }} && worker % {{ team }} == 0) {
    {{ inverse }}
    {{ scale }}
    total[1] *= inverse[0];
    KILN_EACH(f, 2) {{ sums }}[f * plane + start + column] = total[f];
    KILN_EACH(f, 2) statistic[f] += total[f] * scale[0];
  }
}
{{ reductions.merge_team(threads, threads) }}
for (int column = first_column + worker; column < first_column + {{ width }}; column += {{ threads }}) {
  {{ inverse }}
  const float share = metal::precise::divide(-inverse[0], float(rows) * {{ width }}.0f);
  {{ sums }}[2 * plane + start + column] = statistic[0] * share;
  {{ sums }}[3 * plane + start + column] = statistic[1] * share * inverse[0];
}
