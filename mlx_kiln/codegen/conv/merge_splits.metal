%% include "item.metal"
const int column = int(item % {{ columns }}) * {{ lanes }};
const kiln_index row = item / {{ columns }};
float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = 0.0f;
_Pragma("clang loop unroll_count(4)")
for (int split = 0; split < splits; ++split) {
  {{ read }}
  KILN_EACH(e, {{ lanes }}) y[e] += x[e];
}
{# An epilogue leaves out a result by `continue`. #}
KILN_EACH(once, 1) {
  {{ epilogue }}
}
