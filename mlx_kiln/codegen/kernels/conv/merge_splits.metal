%% include "item.metal"
const int column = int(item % {{ columns }}) * {{ lanes }};
const kiln_index row = item / {{ columns }};
%% for name, read in reads.items()
float {{ name }}[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) {{ name }}[e] = 0.0f;
_Pragma("clang loop unroll_count(4)")
for (int split = 0; split < splits; ++split) {
  {{ read }}
  KILN_EACH(e, {{ lanes }}) {{ name }}[e] += x[e];
}
%% endfor
{# An epilogue leaves out a result by `continue`. #}
KILN_EACH(once, 1) {
  {{ epilogue }}
}
