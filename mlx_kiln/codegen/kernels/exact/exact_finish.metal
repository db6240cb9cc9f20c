%% include "item.metal"
const int segment = int(item);
const kiln_index values = kiln_index(positions) * {{ width }};
const kiln_index in_lane = values / {{ 2 * cpu_lanes }} * 2;

kiln_index count = 0;
float mean = 0.0f;
float squares = 0.0f;
for (kiln_index index = in_lane * {{ cpu_lanes }}; index < values; ++index) {
  {{ element }}
  const float gap = x[0] - mean;
  mean += metal::precise::divide(gap, float(++count));
  squares = metal::fma(gap, x[0] - mean, squares);
}
for (int lane = 0; lane < {{ cpu_lanes }}; ++lane) {
  const kiln_index place = 2 * (kiln_index(lane) * segments + segment);
  const float share = metal::precise::divide(float(in_lane), float(count + in_lane));
  const float gap = {{ moments }}[place] - mean;
  mean = metal::fma(share, gap, mean);
  squares += metal::fma(gap * gap * share, float(count), {{ moments }}[place + 1]);
  count += in_lane;
}
const float variance = metal::precise::divide(squares, float(values));
{{ statistics }}[2 * item] = mean;
{{ statistics }}[2 * item + 1] = kiln_inverse_root(variance < 0.0f ? 0.0f : variance, {{ eps[0] | literal }}, {{ eps[1] | literal }});
