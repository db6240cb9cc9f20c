%% include "item.metal"
const kiln_index row = item / {{ columns }};
const int column = int(item % {{ columns }}) * {{ lanes }};
{{ work }}
