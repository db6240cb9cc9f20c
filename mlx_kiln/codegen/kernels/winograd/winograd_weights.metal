%% include "item.metal"
float taps[{{ shares[0] | length }}];
KILN_EACH(t, {{ shares[0] | length }}) taps[t] = float({{ by_tap }}[t * kiln_index(count) + item]);
%% if divisors
const float factor = metal::precise::divide(1.0f, {{ divisors }}[item % {{ outputs }}]);
const float restored = metal::precise::divide(1.0f, {{ balance }}[item / {{ outputs }} % {{ channels }}]);
KILN_EACH(t, {{ shares[0] | length }}) taps[t] *= restored;
%% endif
%% for row in shares
{{ points }}[{{ loop.index0 }} * kiln_index(count) + item] = {{ types[dtype] }}({{ "factor * " if divisors }}(
  {%- for share in row %}{{ " + " if not loop.first }}{{ share | literal }} * taps[{{ loop.index0 }}]{% endfor %}));
%% endfor
