%% import "transforms.metal" as transforms
%% include "item.metal"
%% set planar_taps = shares[0] | length
const int first = int(item) * {{ lanes }}, channel = first % {{ channels }};
float taps[{{ mixed_taps * planar_taps }}][{{ lanes }}];
KILN_EACH(t, {{ mixed_taps * planar_taps }}) KILN_EACH(e, {{ lanes }}) {
  const kiln_index row = kiln_index(first / {{ channels }}) * {{ mixed_taps * planar_taps }} + t;
  taps[t][e] = float({{ weights }}[row * {{ channels }} + channel + e]);
  %% if divisors
  taps[t][e] *= metal::precise::divide(1.0f, {{ balance }}[channel + e]);
  taps[t][e] *= metal::precise::divide(1.0f, {{ divisors }}[first / {{ terms }}]);
  %% endif
}
for (int q = 0; q < depth_points; ++q) {
  float plane[{{ planar_taps }}][{{ lanes }}], value[{{ lanes }}];
  KILN_EACH(t, {{ planar_taps }}) KILN_EACH(e, {{ lanes }}) {
    %% if mixes
    plane[t][e] = 0.0f;
    KILN_EACH(d, {{ mixed_taps }}) plane[t][e] += {{ mixes }}[q * {{ mixed_taps }} + d] * taps[d * {{ planar_taps }} + t][e];
    %% else
    plane[t][e] = taps[t][e];
    %% endif
  }
  const kiln_index at = kiln_index(q * {{ shares | length }}) * count + first;
  %% for row in shares
  KILN_EACH(e, {{ lanes }}) value[e] =
    {%- for tap in range(planar_taps) if row[tap] %}{{ " +" if not loop.first }} {{ row[tap] | literal }} * plane[{{ tap }}][e]{% endfor %};
  {{ transforms.put(lanes, "%s + (at + %d * kiln_index(count))" % (points, loop.index0), "value", types[dtype]) | trim }}
  %% endfor
}
