%% set _, members, keys, rows = operands
%% include "window.metal"
int found = -1;
if (whole) {
  // Every thread takes the same number of turns, and ends at the first key that is not lower.
  int place = 0;
  for (int left = key_count; left > 1; left -= left / 2) {
    if ({{ keys }}[place + left / 2 - 1] < key) place += left / 2;
  }
  if ({{ keys }}[place] == key) {
    const kiln_index member = {{ rows }}[place];
    found = int(member);
    KILN_EACH(axis, 4) if (long({{ members }}[member * 4 + axis]) != cell[axis]) found = -1;
  }
}
{{ results[0] }}[item] = found;
