  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int key_count = kiln_sizes[2];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / 27;
  const int tap = int(item % 27);
  long cell[4];
  cell[0] = in0[row * 4];
  bool whole = true;
  const long moved0 = long(in0[row * 4 + 1]) * 1 + long(tap / 9 % 3) * 1 + -1;
  cell[1] = kiln_floor_divide(moved0, 1);
  whole = whole && cell[1] * 1 == moved0;
  const long moved1 = long(in0[row * 4 + 2]) * 1 + long(tap / 3 % 3) * 1 + -1;
  cell[2] = kiln_floor_divide(moved1, 1);
  whole = whole && cell[2] * 1 == moved1;
  const long moved2 = long(in0[row * 4 + 3]) * 1 + long(tap / 1 % 3) * 1 + -1;
  cell[3] = kiln_floor_divide(moved2, 1);
  whole = whole && cell[3] * 1 == moved2;
  long key = kiln_key(cell);
  int found = -1;
  if (whole) {
    // Every thread takes the same number of turns, and ends at the first key that is not lower.
    int place = 0;
    for (int left = key_count; left > 1; left -= left / 2) {
      if (in2[place + left / 2 - 1] < key) place += left / 2;
    }
    if (in2[place] == key) {
      const kiln_index member = in3[place];
      found = int(member);
      KILN_EACH(axis, 4) if (long(in1[member * 4 + axis]) != cell[axis]) found = -1;
    }
  }
  out0[item] = found;
