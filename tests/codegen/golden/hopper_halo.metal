  const int size_z = kiln_sizes[0];
  const int results_z = kiln_sizes[1];
  const int low_z = kiln_sizes[2];
  const int size_y = kiln_sizes[3];
  const int results_y = kiln_sizes[4];
  const int low_y = kiln_sizes[5];
  const int size_x = kiln_sizes[6];
  const int results_x = kiln_sizes[7];
  const int low_x = kiln_sizes[8];
  const int blocks = kiln_sizes[9];
  const int tiles_down = kiln_sizes[10];
  const int tiles_across = kiln_sizes[11];
  const int jobs = kiln_sizes[12];
  const int threadgroups = kiln_sizes[13];
  const int size0 = kiln_sizes[14];
  const int size1 = kiln_sizes[15];
  const int size2 = kiln_sizes[16];
  const int size3 = kiln_sizes[17];

  const int worker = int(thread_position_in_threadgroup.x);
  float* const tile = kiln_shared_memory();
  const uint staging = kiln_shared_address(tile);
  // The shuffle tells the compiler that all of a warp has one value.
  const uint warpgroup = metal::simd_shuffle(uint(worker) / 128u, ushort(0));
  int next_image = 0, next_z = 0, next_top = 0, next_left = 0;
  int loading_job = int(threadgroup_position_in_grid.x), loading_step = 0, filling = 0, reading = 2;
  _Pragma("clang loop unroll_count(1)")
  for (int early = 0; early < 2; ++early) {
    if (loading_job < jobs) {
      if (loading_step == 0) {
        const int job = loading_job;
        const int block = job / 1 % blocks;
        next_image = job / 1 / blocks, next_z = block / (tiles_down * tiles_across);
        next_top = block / tiles_across % tiles_down * 16, next_left = block % tiles_across * 24;
      }
      const uint filled = staging + filling * 28928;
      const device float16_t* factors = in1 + kiln_index(loading_job % 1 * 2 + loading_step) * 6912;
      KILN_EACH(i, 4) {
        const int piece = worker + i * 256;
        if (piece < 864) kiln_copy(filled + 15104 + piece * 16, factors + piece * 8, true);
      }
      const int image = next_image, inner_z = next_z + loading_step / 1 - low_z;
      const int channel = loading_step % 1 * 16 + worker % 2 * 8;
      if ((ulong(in0)) % 16 == 0) {
        KILN_EACH(i, 4) {
          const int piece = worker + i * 256, pixel = piece / 2;
          if (pixel >= 468) break;
          const int inner_y = next_top + pixel / 26 - low_y, inner_x = next_left + pixel % 26 - low_x;
          const bool live = uint(inner_z) < uint(size_z) && uint(inner_y) < uint(size_y) && uint(inner_x) < uint(size_x) && channel < 8;

          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            const kiln_index i4 = kiln_index(inner_z);
            const kiln_index i5 = i4 * size0 + inner_y;
            const kiln_index i6 = i5 * size1 + inner_x;
            source = in0 + (i6 * 8 + channel); found = true;
          }
          kiln_copy(filled + (piece ^ (worker / 8 % 2)) * 16, source, found);
        }
      } else {
        KILN_EACH(i, 4) {
          const int piece = worker + i * 256, pixel = piece / 2;
          if (pixel >= 468) break;
          const int inner_y = next_top + pixel / 26 - low_y, inner_x = next_left + pixel % 26 - low_x;
          const bool live = uint(inner_z) < uint(size_z) && uint(inner_y) < uint(size_y) && uint(inner_x) < uint(size_x) && channel < 8;

          const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
          bool found = false;
          if (live) {
            const kiln_index i4 = kiln_index(inner_z);
            const kiln_index i5 = i4 * size0 + inner_y;
            const kiln_index i6 = i5 * size1 + inner_x;
            source = in0 + (i6 * 8 + channel); found = true;
          }
          kiln_copy_packed(filled + (piece ^ (worker / 8 % 2)) * 16, source, found);
        }
      }
      filling = filling == 2 ? 0 : filling + 1;
      loading_step = loading_step == 1 ? 0 : loading_step + 1;
      loading_job += loading_step == 0 ? threadgroups : 0;
    }
    kiln_commit_copies();
  }
  _Pragma("clang loop unroll_count(1)")
  for (int job = int(threadgroup_position_in_grid.x); job < jobs; job += threadgroups) {
    float sums[3][24];
    KILN_EACH(part, 3) KILN_EACH(e, 24) sums[part][e] = 0.0f;
    _Pragma("clang loop unroll_count(1)")
    for (int done = 0; done < 2; ++done) {
      kiln_await_copies<1>();
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (loading_job < jobs) {
        if (loading_step == 0) {
          const int job = loading_job;
          const int block = job / 1 % blocks;
          next_image = job / 1 / blocks, next_z = block / (tiles_down * tiles_across);
          next_top = block / tiles_across % tiles_down * 16, next_left = block % tiles_across * 24;
        }
        const uint filled = staging + filling * 28928;
        const device float16_t* factors = in1 + kiln_index(loading_job % 1 * 2 + loading_step) * 6912;
        KILN_EACH(i, 4) {
          const int piece = worker + i * 256;
          if (piece < 864) kiln_copy(filled + 15104 + piece * 16, factors + piece * 8, true);
        }
        const int image = next_image, inner_z = next_z + loading_step / 1 - low_z;
        const int channel = loading_step % 1 * 16 + worker % 2 * 8;
        if ((ulong(in0)) % 16 == 0) {
          KILN_EACH(i, 4) {
            const int piece = worker + i * 256, pixel = piece / 2;
            if (pixel >= 468) break;
            const int inner_y = next_top + pixel / 26 - low_y, inner_x = next_left + pixel % 26 - low_x;
            const bool live = uint(inner_z) < uint(size_z) && uint(inner_y) < uint(size_y) && uint(inner_x) < uint(size_x) && channel < 8;

            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              const kiln_index i4 = kiln_index(inner_z);
              const kiln_index i5 = i4 * size0 + inner_y;
              const kiln_index i6 = i5 * size1 + inner_x;
              source = in0 + (i6 * 8 + channel); found = true;
            }
            kiln_copy(filled + (piece ^ (worker / 8 % 2)) * 16, source, found);
          }
        } else {
          KILN_EACH(i, 4) {
            const int piece = worker + i * 256, pixel = piece / 2;
            if (pixel >= 468) break;
            const int inner_y = next_top + pixel / 26 - low_y, inner_x = next_left + pixel % 26 - low_x;
            const bool live = uint(inner_z) < uint(size_z) && uint(inner_y) < uint(size_y) && uint(inner_x) < uint(size_x) && channel < 8;

            const device float16_t* source = reinterpret_cast<const device float16_t*>(out0);
            bool found = false;
            if (live) {
              const kiln_index i4 = kiln_index(inner_z);
              const kiln_index i5 = i4 * size0 + inner_y;
              const kiln_index i6 = i5 * size1 + inner_x;
              source = in0 + (i6 * 8 + channel); found = true;
            }
            kiln_copy_packed(filled + (piece ^ (worker / 8 % 2)) * 16, source, found);
          }
        }
        filling = filling == 2 ? 0 : filling + 1;
        loading_step = loading_step == 1 ? 0 : loading_step + 1;
        loading_job += loading_step == 0 ? threadgroups : 0;
      }
      kiln_commit_copies();
      reading = reading == 2 ? 0 : reading + 1;
      const uint ready = staging + reading * 28928;
      const uint own_pixels = ready + warpgroup * 6656;
      kiln_begin_multiplies();
      KILN_EACH(tap, 9) KILN_EACH(inner, 1) KILN_EACH(square, 3) {
        const int pixel = tap / 3 * 26 + tap % 3 + 8 * square;
        kiln_multiply_16(sums[square], kiln_describe<32>(own_pixels, pixel * 32 + 32 * inner, 832, 16),
        kiln_describe<16>(ready, 15104 + (tap * 2 + 2 * inner) * 768, 128, 768));
      }
      kiln_commit_multiplies();
      kiln_await_multiplies<0>();
    }
    kiln_await_multiplies<0>();
    KILN_EACH(part, 3) kiln_settle(sums[part]);
    const int block = job / 1 % blocks;
    const int own_image = job / 1 / blocks, own_z = block / (tiles_down * tiles_across);
    const int own_top = block / tiles_across % tiles_down * 16, own_left = block % tiles_across * 24;
    const int image = own_image, at_z = own_z;
    KILN_EACH(run, 3) {
      const int first_column = job % 1 * 48 + run * 16;
      float count = 0.0f, around[2][3];
      KILN_EACH(u, 2) kiln_clear(around[u]);
      KILN_EACH(square, 3) KILN_EACH(half_of_rows, 2) {
        const int at_y = own_top + worker / 32 * 2 + half_of_rows, at_x = own_left + 8 * square + worker % 32 / 4;
        const int column = first_column + worker % 4 * 4;
        if (at_y >= results_y || at_x >= results_x || column >= 40) continue;
        float y[4]; KILN_EACH(e, 4) y[e] = sums[square][((run) * 4 + e) / 2 * 4 + 2 * half_of_rows + ((run) * 4 + e) % 2];
        const kiln_index i0 = kiln_index(at_z);
        const kiln_index i1 = i0 * size2 + at_y;
        const kiln_index i2 = i1 * size3 + at_x;
        float v3[4]; KILN_EACH(e, 4) v3[e] = float(float16_t(y[e]));
        kiln_put(out0 + (i2 * 40 + column), v3);
        float x[4]; KILN_EACH(e, 4) x[e] = v3[e];
        KILN_EACH(u, 2) kiln_add_around<2>(around[u], x, u * 2, count == 0.0f);
        count += 2.0f;
      }
      float moments[2][3];
      KILN_EACH(u, 2) kiln_clear(moments[u]);
      KILN_EACH(u, 2) kiln_merge_around(moments[u], around[u], count);
      // The stage that was read last is free until the next job's first step.
      threadgroup float* const scratch = tile + reading * 7232;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      KILN_EACH(f, 6) scratch[f * 256 + worker] = moments[f / 3][f % 3];
      threadgroup_barrier(mem_flags::mem_threadgroup);
      KILN_EACH(turn, 1) {
        const int own = (turn * 256 + worker) / 32;
        const int giver = own % 4, u = metal::min(own / 4, 1);
        float merged[3];
        kiln_clear(merged);
        for (int r = worker % 32; r < 64; r += 32) {
          float other[3];
          KILN_EACH(f, 3) other[f] = scratch[(3 * u + f) * 256 + r * 4 + giver];
          kiln_merge(merged, other);
        }
        for (int reach = 1; reach < 32; reach *= 2) {
          float other[KILN_FIELDS];
          KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(merged[f], ushort(reach));
          kiln_merge(merged, other);
        }
        const int output = first_column + giver * 4 + u * 2;
        if (own < 8 && worker % 32 == 0 && output < 40) {
          const kiln_index of_unit = kiln_index(image) * 20 + output % 40 / 2;
          KILN_EACH(f, 3) out1[((of_unit * blocks + block) * 1 + output / 40) * 3 + f] = merged[f];
        }
      }
    }
  }
