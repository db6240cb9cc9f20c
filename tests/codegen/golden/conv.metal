  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
  const int size4 = kiln_sizes[6];
  const int size5 = kiln_sizes[7];
  const int size6 = kiln_sizes[8];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / 2 / blocks;
  const int block = job / 2 % blocks;
  const int first_column = job % 2 * 64;
  const int column = first_column + worker % 8 * 8;
  const int thread_row = worker / 8;

  const int first_row = block * 64;
  const int block_rows = metal::min(64, rows - first_row);
  const int stage_row = worker / 8, stage_output = stage_row;
  const int stage_lane = worker % 8 * 4;

  // Rows and columns past the end repeat the last one, and are dropped in the epilogue.
  int origin[4][3], k;
  KILN_EACH(i, 4) {
    const kiln_index row = kiln_index(image) * rows + first_row + metal::min(stage_row + i * 16, block_rows - 1);
    const int i8 = int(row % size0);
    const kiln_index i9 = row / size0;
    const int i10 = int(i9 % size1);
    const kiln_index i11 = i9 / size1;
    const int i12 = int(i11);
    origin[i][0] = i12;
    origin[i][1] = i10 * 1 - size2;
    origin[i][2] = i8 * 1 - size3;
  }
  k = stage_lane;

  threadgroup float tile[4608];
  const int part_row = worker / 64 * 32;
  const int part_column = worker / 32 % 2 * 32;
  metal::simdgroup_matrix<float, 8, 8> sums[4][4];
  KILN_EACH(m, 4) KILN_EACH(n, 4) sums[m][n] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

  for (int done = 0; done < 216; done += 32) {
    const bool live = k < 216;
    const int c = int(uint(k) % 24u);
    const int tap0 = int(uint(k) / 72u % 3u);
    const int tap1 = int(uint(k) / 24u % 3u);
    KILN_EACH(i, 4) {
      float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
      const int i14 = origin[i][1] + tap0 * 1;
      const int i15 = origin[i][2] + tap1 * 1;
      if (live && uint(i14) < uint(size4) && uint(i15) < uint(size5)) {
        const int i16 = origin[i][0];
        const kiln_index i17 = kiln_index(i16);
        const int i20 = int(uint(i14) / 2u);
        const kiln_index i21 = i17 * size6 + i20;
        const kiln_index i22 = i21 * size5 + i15;
        float v23[4]; kiln_fetch_packed(v23, in1 + (i22 * 24 + c));
        KILN_EACH(e, 4) staged[e] = v23[e];
      }
      KILN_EACH(e, 4) tile[(stage_row + i * 16) * 36 + stage_lane + e] = staged[e];
    }
    KILN_EACH(i, 4) {
      const int o = metal::min(first_column + stage_output + i * 16, 72 - 8 + stage_output % 8);
      float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
      if (live) {
        float v24[4]; kiln_fetch_packed(v24, in2 + (kiln_index(o) * 216 + k));
        KILN_EACH(e, 4) staged[e] = v24[e];
      }
      KILN_EACH(e, 4) tile[(64 + stage_row + i * 16) * 36 + stage_lane + e] = staged[e];
    }
    k += 32;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int inner = 0; inner < 32; inner += 8) {
      metal::simdgroup_matrix<float, 8, 8> left[4], right[4];
      KILN_EACH(m, 4) metal::simdgroup_load(left[m], tile + (part_row + 8 * m) * 36 + inner, 36);
      KILN_EACH(n, 4) metal::simdgroup_load(right[n], tile + (64 + part_column + 8 * n) * 36 + inner, 36, ulong2(0, 0), true);
      KILN_EACH(m, 4) KILN_EACH(n, 4) metal::simdgroup_multiply_accumulate(sums[m][n], left[m], right[n], sums[m][n]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  KILN_EACH(m, 4) KILN_EACH(n, 4) metal::simdgroup_store(sums[m][n], tile + (part_row + 8 * m) * 68 + part_column + 8 * n, 68);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float count = 0.0f, around[1][3];
  KILN_EACH(u, 1) kiln_clear(around[u]);

  const bool has_column = column < 72;
  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < (has_column ? block_rows : 0); r += 16) {
    const kiln_index row = kiln_index(image) * rows + first_row + r;
    float y[8]; KILN_EACH(e, 8) y[e] = tile[r * 68 + worker % 8 * 8 + e];
    float v6[8]; kiln_fetch_packed(v6, in0 + (column));
    float v7[8]; KILN_EACH(e, 8) v7[e] = float(float16_t(y[e] + v6[e]));
    kiln_put(out0 + (row * 72 + column), v7);
    float x[8]; KILN_EACH(e, 8) x[e] = v7[e];
    KILN_EACH(u, 1) kiln_add_around<8>(around[u], x, u * 8, count == 0.0f);
    count += 8.0f;
  }
  float moments[1][3];
  KILN_EACH(u, 1) kiln_clear(moments[u]);
  KILN_EACH(u, 1) kiln_merge_around(moments[u], around[u], count);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(f, 3) tile[f * 128 + worker] = moments[f / 3][f % 3];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(turn, 1) {
    const int own = (turn * 128 + worker) / 16;
    const int giver = own % 8, u = metal::min(own / 8, 0);
    float merged[3];
    kiln_clear(merged);
    for (int r = worker % 16; r < 16; r += 16) {
      float other[3];
      KILN_EACH(f, 3) other[f] = tile[(3 * u + f) * 128 + r * 8 + giver];
      kiln_merge(merged, other);
    }
    for (int reach = 1; reach < 16; reach *= 2) {
      float other[KILN_FIELDS];
      KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(merged[f], ushort(reach));
      kiln_merge(merged, other);
    }
    const int output = first_column + giver * 8 + u * 8;
    if (own < 8 && worker % 16 == 0 && output < 72) {
      const kiln_index of_unit = kiln_index(image) * 9 + output % 72 / 8;
      KILN_EACH(f, 3) out1[((of_unit * blocks + block) * 1 + output / 72) * 3 + f] = merged[f];
    }
  }
