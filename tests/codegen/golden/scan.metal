  const int steps = kiln_sizes[0];
  const int batch = kiln_sizes[1];
  const int first_turn = kiln_sizes[2];
  const int turns = kiln_sizes[3];
  const int state_row = kiln_sizes[4];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int way = job / batch;
  const int sequence = job % batch;
  const kiln_index plane = kiln_index(batch) * 80;
  const kiln_index home = kiln_index(job) * 40;

  // A step reads one half and writes the other, so one barrier separates it from the next.
  threadgroup float hidden[80];
  float memory[1];
  KILN_EACH(r, 1) if (r * 64 + worker < 40) {
    const int unit = r * 64 + worker;
    hidden[unit] = float(in2[state_row * plane + home + unit]);
    memory[r] = float(in2[(state_row + 1) * plane + home + unit]);
  }

  for (int turn = 0; turn < turns; ++turn) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const int now = turn % 2 * 40;
    const int moment = (way == 0 ? (false) : (true)) ? steps - 1 - first_turn - turn : first_turn + turn;
    const kiln_index token = kiln_index(moment) * batch + sequence;
    const kiln_index row = (token * 2 + way) * 160;
    const bool goes = float(in4[token]) > 0.0f;
    KILN_EACH(r, 1) if (r * 64 + worker < 40) {
      const int unit = r * 64 + worker;
      const float before = hidden[now + unit];
      float sums[4];
      KILN_EACH(g, 4) sums[g] = 0.0f;
      for (int k = 0; k < 40; ++k) {
        const float seen = hidden[now + k];
        const kiln_index from = (kiln_index(way) * 40 + k) * 160 + unit;
        sums[0] += seen * float(in1[from + 0]);
        sums[1] += seen * float(in1[from + 40]);
        sums[2] += seen * float(in1[from + 80]);
        sums[3] += seen * float(in1[from + 120]);
      }
      const float admit_sum = float(in0[row + 0 + unit]) + sums[0] + float(in3[(way * 3 + 0) * 40 + unit]) * memory[r];
      const float admit_clipped = kiln_minimum(kiln_maximum(admit_sum, (-3.0f)), 3.0f);
      const float admit = kiln_sigmoid(admit_clipped);
      const float keep_sum = float(in0[row + 80 + unit]) + sums[2] + float(in3[(way * 3 + 2) * 40 + unit]) * memory[r];
      const float keep_clipped = kiln_minimum(kiln_maximum(keep_sum, (-3.0f)), 3.0f);
      const float keep = kiln_sigmoid(keep_clipped);
      const float fresh_sum = float(in0[row + 120 + unit]) + sums[3];
      const float fresh_clipped = kiln_minimum(kiln_maximum(fresh_sum, (-3.0f)), 3.0f);
      const float fresh = metal::precise::tanh(fresh_clipped);
      const float kept = keep * memory[r] + admit * fresh;
      const float show_sum = float(in0[row + 40 + unit]) + sums[1] + float(in3[(way * 3 + 1) * 40 + unit]) * kept;
      const float show_clipped = kiln_minimum(kiln_maximum(show_sum, (-3.0f)), 3.0f);
      const float show = kiln_sigmoid(show_clipped);
      const float after = show * (metal::precise::tanh(kept));
      memory[r] = goes ? kept : memory[r];
      hidden[40 - now + unit] = goes ? after : before;
      out0[turn * plane + home + unit] = goes ? after : 0.0f;
    }
  }

  KILN_EACH(r, 1) if (r * 64 + worker < 40) {
    const int unit = r * 64 + worker;
    out0[turns * plane + home + unit] = hidden[turns % 2 * 40 + unit];
    out0[(turns + 1) * plane + home + unit] = memory[r];
  }
