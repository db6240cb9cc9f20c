  const int positions = kiln_sizes[0];
  const int share = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
  const int size4 = kiln_sizes[6];
  const int size5 = kiln_sizes[7];

  const int worker = int(thread_position_in_threadgroup.x);
  // Threadgroups that read the same positions run together, and so share them in the cache.
  const int job = int(threadgroup_position_in_grid.x);
  const int first_product = job % 4 * 64;
  const int first_output = job / 4 % 1 * 64;
  const int group = job / 4 % 1;
  const int split = job / 4;
  const int stage_row = worker / 8;
  const int stage_lane = worker % 8 * 4;
  const int steps = (metal::min(share, positions - split * share) + 31) / 32;
  int position = split * share + stage_row;

  threadgroup float tile[4608];
  const int part_row = worker / 64 * 32;
  const int part_column = worker / 32 % 2 * 32;
  metal::simdgroup_matrix<float, 8, 8> sums[4][4];
  KILN_EACH(m, 4) KILN_EACH(n, 4) sums[m][n] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

  for (int done = 0; done < steps * 32; done += 32) {
    KILN_EACH(turn, 2) {
      const bool is_inside = position + turn * 16 < positions;
      const kiln_index row = metal::min(position + turn * 16, positions - 1);
      const int i = 0;
      int origin[1][3];
      const int i0 = int(row % size0);
      const kiln_index i1 = row / size0;
      const int i2 = int(i1 % size1);
      const kiln_index i3 = i1 / size1;
      const int i4 = int(i3);
      origin[i][0] = i4;
      origin[i][1] = i2 * 2 - size2;
      origin[i][2] = i0 * 2 - size3;
      KILN_EACH(block, 2) {
        const int piece = first_product + block * 32 + stage_lane;
        float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
        KILN_EACH(part, 1) {
          const int k = piece + part * 4;
          const bool live = is_inside && k < 216;
          const int c = group * 24 + int(uint(k) % 24u);
          const int tap0 = int(uint(k) / 72u % 3u);
          const int tap1 = int(uint(k) / 24u % 3u);
          const int i6 = origin[i][1] + tap0 * 1;
          const int i7 = origin[i][2] + tap1 * 1;
          if (live && uint(i6) < uint(size4) && uint(i7) < uint(size5)) {
            const int i8 = origin[i][0];
            const kiln_index i9 = kiln_index(i8);
            const kiln_index i10 = i9 * size4 + i6;
            const kiln_index i11 = i10 * size5 + i7;
            float v12[4]; kiln_fetch_packed(v12, in0 + (i11 * 24 + c));
            KILN_EACH(e, 4) staged[e] = v12[e];
          }
        }
        KILN_EACH(e, 4) tile[(0 + block * 32 + turn * 16 + stage_row) * 36 + stage_lane + e] = staged[e];
      }
      KILN_EACH(block, 2) {
        const int piece = first_output + block * 32 + stage_lane;
        float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
        KILN_EACH(part, 1) {
          const int k = piece + part * 4;
          const bool live = is_inside && k < 40;
          const int o = group * 40 + k;
          if (live) {
            float v19[4]; kiln_fetch_packed(v19, in1 + (row * 40 + o));
            KILN_EACH(e, 4) staged[e] = v19[e];
          }
        }
        KILN_EACH(e, 4) tile[(64 + block * 32 + turn * 16 + stage_row) * 36 + stage_lane + e] = staged[e];
      }
    }
    position += 32;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int inner = 0; inner < 32; inner += 8) {
      metal::simdgroup_matrix<float, 8, 8> left[4], right[4];
      KILN_EACH(m, 4) metal::simdgroup_load(left[m], tile + ((part_row + 8 * m) / 32 * 32 + inner) * 36 + (part_row + 8 * m) % 32, 36, ulong2(0, 0), true);
      KILN_EACH(n, 4) metal::simdgroup_load(right[n], tile + ((64 + part_column + 8 * n) / 32 * 32 + inner) * 36 + (64 + part_column + 8 * n) % 32, 36);
      KILN_EACH(m, 4) KILN_EACH(n, 4) metal::simdgroup_multiply_accumulate(sums[m][n], left[m], right[n], sums[m][n]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  KILN_EACH(m, 4) KILN_EACH(n, 4) metal::simdgroup_store(sums[m][n], tile + (part_row + 8 * m) * 68 + part_column + 8 * n, 68);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int r = worker % 64;
  const int own_outputs = first_product + r < 216 ? metal::min(64, 40 - first_output) : 0;
  for (int n = worker / 64; n < own_outputs; n += 2) {
    const kiln_index series = (kiln_index(split) * 1 + group) * 40 + first_output + n;
    out0[series * 216 + first_product + r] = tile[r * 68 + n];
  }
