%% include "item.metal"
const kiln_index last_item = kiln_index(last_group) * {{ threads }} + last_thread;
const kiln_index first_row = item / {{ columns }} * {{ own_rows }};
const int column = int(item % {{ columns }}) * {{ lanes }};
// Rows past the end repeat the last one, and are not stored.
const int rows = last_item - item < {{ columns }} ? last_rows : {{ own_rows }};
