{# `cell` is what the item's tap reaches from its row of the first operand, rounded down. #}
%% set volume = taps[0] * taps[1] * taps[2]
%% include "item.metal"
const kiln_index row = item / {{ volume }};
const int tap = int(item % {{ volume }});
long cell[4];
cell[0] = {{ operands[0] }}[row * 4];
bool whole = true;
%% for inner in (taps[1] * taps[2], taps[2], 1)
%% set i = loop.index0
const long moved{{ i }} = long({{ operands[0] }}[row * 4 + {{ i + 1 }}]) * {{ scale[i] }} + long(tap / {{ inner }} % {{ taps[i] }}) * {{ gap[i] }} + {{ start[i] }};
cell[{{ i + 1 }}] = kiln_floor_divide(moved{{ i }}, {{ divisor[i] }});
whole = whole && cell[{{ i + 1 }}] * {{ divisor[i] }} == moved{{ i }};
%% endfor
long key = kiln_key(cell);
