const int item = int(threadgroup_position_in_grid.x) * {{ threads }} + int(thread_position_in_threadgroup.x);
if (item >= images * {{ channels }}) return;
const int image = item / {{ channels }};
const int channel = item % {{ channels }};

float statistic[3];
kiln_clear(statistic);
for (int part = 0; part < count; ++part) {
  const int from = ((part * images + image) * {{ groups }} + channel / {{ channels // groups }}) * 3;
  float other[3];
  KILN_EACH(f, 3) other[f] = {{ parts }}[from + f];
  kiln_merge(statistic, other);
}
{{ centre }}[item] = statistic[1];
{{ gain }}[item] = {{ scale }}[channel] * metal::precise::rsqrt(kiln_variance(statistic) + {{ eps | literal }});
