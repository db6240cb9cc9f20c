%% set reached, reached_live, keys = results
%% set low, high = cells.cell_limits(stride)
%% include "window.metal"
%% for axis in (1, 2, 3)
if (cell[{{ axis }}] < {{ low[axis] }}l || cell[{{ axis }}] > {{ high[axis] }}l) key = -{{ cells.Fault.OVERFLOW.value }};
%% endfor
%% if exact
if (!whole) key = -{{ cells.Fault.INDIVISIBLE.value }};
%% endif
const bool live = {{ operands[1] }}[row];
KILN_EACH(axis, 4) {{ reached }}[item * 4 + axis] = live && key >= 0 ? int(cell[axis]) : 0;
{{ reached_live }}[item] = live;
{{ keys }}[item] = live ? key : KILN_NO_KEY;
