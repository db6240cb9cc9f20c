%% include "item.metal"
const int image = int(item / {{ channels }});
const int channel = int(item % {{ channels }});

float statistic[3];
kiln_clear(statistic);
for (int part = 0; part < count; ++part) {
  const int from = ((part * images + image) * {{ groups }} + channel / {{ channels // groups }}) * 3;
  float other[3];
  KILN_EACH(f, 3) other[f] = {{ parts }}[from + f];
  kiln_merge(statistic, other);
}
{{ factors }}[item] = statistic[1];
{{ factors }}[images * {{ channels }} + item] = {{ scale }}[channel] * metal::precise::rsqrt(kiln_variance(statistic) + {{ eps | literal }});
