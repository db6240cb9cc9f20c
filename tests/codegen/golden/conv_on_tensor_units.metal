  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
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
  const int stage_lane = worker % 8 * 8;

  // Rows and columns past the end repeat the last one, and are dropped in the epilogue.
  int origin[4][3], k;
  KILN_EACH(i, 4) {
    const kiln_index row = kiln_index(image) * rows + first_row + metal::min(stage_row + i * 16, block_rows - 1);
    const int i7 = int(row);
    origin[i][0] = i7;
    origin[i][1] = 0 * 1 - size0;
    origin[i][2] = 0 * 1 - size1;
  }
  k = stage_lane;

  threadgroup float tile[4352];
  threadgroup float16_t* const staging = reinterpret_cast<threadgroup float16_t*>(tile);
  using kiln_extents = metal::dextents<int32_t, 2>;
  using kiln_operand = metal::tensor<threadgroup float16_t, kiln_extents, metal::tensor_inline>;
  kiln_operand left(staging, kiln_extents(64, 64));
  kiln_operand right(staging + 4096, kiln_extents(64, 64));
  constexpr auto tile_form = mpp::tensor_ops::matmul2d_descriptor(64, 64, 64, false, true, false, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<tile_form, metal::execution_simdgroups<4>> multiplier;
  auto sums = multiplier.get_destination_cooperative_tensor<kiln_operand, kiln_operand, float>();
  KILN_UNROLL for (uint16_t slot = 0; slot < sums.get_capacity(); ++slot) {
    if (sums.is_valid_element(slot)) sums[slot] = 0.0f;
  }

  for (int done = 0; done < 40; done += 64) {
    const bool live = k < 40;
    const int c = k;
    const int tap0 = 0;
    const int tap1 = 0;
    KILN_EACH(i, 4) {
      float staged[8]; KILN_EACH(e, 8) staged[e] = 0.0f;
      const int i9 = origin[i][0];
      const int i10 = metal::min(k, 40 - 8);
      const kiln_index i11 = kiln_index(i9);
      float v14[8]; kiln_fetch_packed(v14, in1 + (i11 * 40 + i10));
      KILN_EACH(e, 8) staged[e] = live ? v14[e] : 0.0f;
      KILN_EACH(e, 8) staging[(stage_row + i * 16) * 64 + stage_lane + e] = float16_t(staged[e]);
    }
    KILN_EACH(i, 4) {
      const int o = metal::min(first_column + stage_output + i * 16, 72 - 8 + stage_output % 8);
      float staged[8]; KILN_EACH(e, 8) staged[e] = 0.0f;
      if (live) {
        float v15[8]; kiln_fetch_packed(v15, in2 + (kiln_index(o) * 40 + k));
        KILN_EACH(e, 8) staged[e] = v15[e];
      }
      KILN_EACH(e, 8) staging[(64 + stage_row + i * 16) * 64 + stage_lane + e] = float16_t(staged[e]);
    }
    k += 64;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    multiplier.run(left, right, sums);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  // Which thread holds which result differs from one GPU to the next.
  KILN_UNROLL for (uint16_t slot = 0; slot < sums.get_capacity(); ++slot) {
    if (!sums.is_valid_element(slot)) continue;
    const auto place = sums.get_multidimensional_index(slot);
    tile[int(place[1]) * 68 + int(place[0])] = sums[slot];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const bool has_column = column < 72;
  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < (has_column ? block_rows : 0); r += 16) {
    const kiln_index row = kiln_index(image) * rows + first_row + r;
    float y[8]; KILN_EACH(e, 8) y[e] = tile[r * 68 + worker % 8 * 8 + e];
    float v4[8]; kiln_fetch_packed(v4, in0 + (column));
    float v5[8]; KILN_EACH(e, 8) v5[e] = y[e] + v4[e];
    float v6[8]; KILN_EACH(e, 8) v6[e] = float(float16_t(kiln_gelu(v5[e])));
    kiln_put(out0 + (row * 72 + column), v6);
  }
