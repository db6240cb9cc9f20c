  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int jobs = kiln_sizes[2];
  const int threadgroups = kiln_sizes[3];

  const int worker = int(thread_position_in_threadgroup.x);
  float* const tile = kiln_shared_memory();
  const uint staging = kiln_shared_address(tile);
  // The shuffle tells the compiler that all of a warp has one value.
  const uint warpgroup = metal::simd_shuffle(uint(worker) / 128u, ushort(0));
  const int stage_row = worker / 8, stage_lane = worker % 8 * 8;
  const int stage_output = stage_row / 32 * 32 + stage_row % 8 / 2 * 8 + stage_row % 32 / 8 * 2 + stage_row % 2;
  int origin[4][3], first_column = 0, k = 0;
  int loading_job = int(threadgroup_position_in_grid.x), loading_step = 0, filling = 0, reading = 2;
  _Pragma("clang loop unroll_count(1)")
  for (int early = 0; early < 2; ++early) {
    if (loading_job < jobs) {
      if (loading_step == 0) {
        const int job = loading_job;
        const int image = job / 1 / blocks, first_row = job / 1 % blocks * 128;
        const int block_rows = metal::min(128, rows - first_row);
        first_column = job % 1 * 32;
        KILN_EACH(i, 4) {
          const kiln_index row = kiln_index(image) * rows + first_row + metal::min(stage_row + i * 32, block_rows - 1);
          origin[i][0] = int(row);
        }
        k = stage_lane;
      }
      const uint filled = staging + filling * 20480;
      if ((ulong(in1) | ulong(in2)) % 16 == 0) {
        const bool live = k < 16;
        const int c = k;
        const int tap0 = 0;
        const int tap1 = 0;
        KILN_EACH(i, 4) {
          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            const kiln_index i8 = kiln_index(origin[i][0]);
            source = in1 + (i8 * 16 + c); found = true;
          }
          kiln_copy(filled + ((worker ^ stage_row) & 7) * 16 + (stage_row + i * 32) * 128, source, found);
        }
        KILN_EACH(i, 1) {
          const int o = metal::min(first_column + stage_output + i * 32, 24 - 8 + stage_output % 8);
          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            source = in2 + (kiln_index(o) * 16 + k); found = true;
          }
          kiln_copy(filled + ((worker ^ stage_row) & 7) * 16 + (128 + stage_row + i * 32) * 128, source, found);
        }
        k += 64;
      } else {
        const bool live = k < 16;
        const int c = k;
        const int tap0 = 0;
        const int tap1 = 0;
        KILN_EACH(i, 4) {
          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            const kiln_index i8 = kiln_index(origin[i][0]);
            source = in1 + (i8 * 16 + c); found = true;
          }
          kiln_copy_packed(filled + ((worker ^ stage_row) & 7) * 16 + (stage_row + i * 32) * 128, source, found);
        }
        KILN_EACH(i, 1) {
          const int o = metal::min(first_column + stage_output + i * 32, 24 - 8 + stage_output % 8);
          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            source = in2 + (kiln_index(o) * 16 + k); found = true;
          }
          kiln_copy_packed(filled + ((worker ^ stage_row) & 7) * 16 + (128 + stage_row + i * 32) * 128, source, found);
        }
        k += 64;
      }
      filling = filling == 2 ? 0 : filling + 1;
      loading_step = loading_step == 0 ? 0 : loading_step + 1;
      loading_job += loading_step == 0 ? threadgroups : 0;
    }
    kiln_commit_copies();
  }
  _Pragma("clang loop unroll_count(1)")
  for (int job = int(threadgroup_position_in_grid.x); job < jobs; job += threadgroups) {
    float sums[1][16];
    KILN_EACH(part, 1) KILN_EACH(e, 16) sums[part][e] = 0.0f;
    _Pragma("clang loop unroll_count(1)")
    for (int done = 0; done < 1; ++done) {
      kiln_await_copies<1>();
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (loading_job < jobs) {
        if (loading_step == 0) {
          const int job = loading_job;
          const int image = job / 1 / blocks, first_row = job / 1 % blocks * 128;
          const int block_rows = metal::min(128, rows - first_row);
          first_column = job % 1 * 32;
          KILN_EACH(i, 4) {
            const kiln_index row = kiln_index(image) * rows + first_row + metal::min(stage_row + i * 32, block_rows - 1);
            origin[i][0] = int(row);
          }
          k = stage_lane;
        }
        const uint filled = staging + filling * 20480;
        if ((ulong(in1) | ulong(in2)) % 16 == 0) {
          const bool live = k < 16;
          const int c = k;
          const int tap0 = 0;
          const int tap1 = 0;
          KILN_EACH(i, 4) {
            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              const kiln_index i8 = kiln_index(origin[i][0]);
              source = in1 + (i8 * 16 + c); found = true;
            }
            kiln_copy(filled + ((worker ^ stage_row) & 7) * 16 + (stage_row + i * 32) * 128, source, found);
          }
          KILN_EACH(i, 1) {
            const int o = metal::min(first_column + stage_output + i * 32, 24 - 8 + stage_output % 8);
            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              source = in2 + (kiln_index(o) * 16 + k); found = true;
            }
            kiln_copy(filled + ((worker ^ stage_row) & 7) * 16 + (128 + stage_row + i * 32) * 128, source, found);
          }
          k += 64;
        } else {
          const bool live = k < 16;
          const int c = k;
          const int tap0 = 0;
          const int tap1 = 0;
          KILN_EACH(i, 4) {
            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              const kiln_index i8 = kiln_index(origin[i][0]);
              source = in1 + (i8 * 16 + c); found = true;
            }
            kiln_copy_packed(filled + ((worker ^ stage_row) & 7) * 16 + (stage_row + i * 32) * 128, source, found);
          }
          KILN_EACH(i, 1) {
            const int o = metal::min(first_column + stage_output + i * 32, 24 - 8 + stage_output % 8);
            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              source = in2 + (kiln_index(o) * 16 + k); found = true;
            }
            kiln_copy_packed(filled + ((worker ^ stage_row) & 7) * 16 + (128 + stage_row + i * 32) * 128, source, found);
          }
          k += 64;
        }
        filling = filling == 2 ? 0 : filling + 1;
        loading_step = loading_step == 0 ? 0 : loading_step + 1;
        loading_job += loading_step == 0 ? threadgroups : 0;
      }
      kiln_commit_copies();
      reading = reading == 2 ? 0 : reading + 1;
      const uint ready = staging + reading * 20480;
      kiln_multiply(sums[0], ready + warpgroup * 8192, ready + 16384);
      kiln_await_multiplies<0>();
    }
    kiln_await_multiplies<0>();
    KILN_EACH(part, 1) kiln_settle(sums[part]);
    // Rows and vectors past the end repeat the last one, and store the same again. So no load waits behind a branch.
    const int image = job / 1 / blocks, first_row = job / 1 % blocks * 128;
    const int block_rows = metal::min(128, rows - first_row);
    KILN_EACH(run, 1) KILN_EACH(half_of_rows, 2) {
      const kiln_index row = kiln_index(image) * rows + first_row + metal::min(worker / 32 * 16 + worker % 32 / 4 + 8 * half_of_rows, block_rows - 1);
      const int column = metal::min(job % 1 * 32 + run * 32 + worker % 4 * 8, 16);
      float y[8]; KILN_EACH(e, 8) y[e] = sums[0][((run + 0) * 8 + e) / 2 * 4 + 2 * half_of_rows + ((run + 0) * 8 + e) % 2];
      float v6[8]; kiln_fetch_packed(v6, in0 + (row * 24 + column));
      float v7[8]; KILN_EACH(e, 8) v7[e] = float(float16_t(y[e] + v6[e]));
      kiln_put(out0 + (row * 24 + column), v7);
    }
  }
