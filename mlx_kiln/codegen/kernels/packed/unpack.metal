%% set work
const kiln_index first = item * {{ lanes }};
const uint word = {{ words }}[first / {{ 32 // bits }}] >> uint(first % {{ 32 // bits }} * {{ bits }});
float y[{{ lanes }}];
KILN_EACH(e, {{ lanes }}) {
  const kiln_index block = {{ block }};
  const float code = float((word >> uint(e * {{ bits }})) & {{ 2 ** bits - 1 }}u);
  y[e] = (code - float({{ zeros }}[{{ "block" if has_zeros else 0 }}])) * float({{ scales }}[block]);
}
{{ epilogue }}
%% endset
%% include "elementwise.metal"
