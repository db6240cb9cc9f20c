%% set members, keys, order = operands
%% set ascending, first, faults = results
%% include "item.metal"
const kiln_index row = {{ order }}[item], before = {{ order }}[item > 0 ? item - 1 : 0];
const long key = {{ keys }}[row];
const bool live = key != KILN_NO_KEY;
const bool repeats = live && item > 0 && {{ keys }}[before] == key;
int fault = 0;
if (repeats) {
  bool same = true;
  KILN_EACH(axis, 4) same = same && {{ members }}[row * 4 + axis] == {{ members }}[before * 4 + axis];
  fault = same ? {{ cells.Fault.DUPLICATE.value if unique else 0 }} : {{ cells.Fault.SHARED_KEY.value }};
}
if (key < 0) fault = int(-key);
{{ ascending }}[item] = key;
{{ first }}[row] = live && !repeats ? 1 : 0;
{{ faults }}[item] = fault > 0 ? (fault << {{ cells.ROW_BITS }}) + metal::min(int(row), {{ 2 ** cells.ROW_BITS - 1 }}) : 0;
