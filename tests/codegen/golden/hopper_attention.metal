  const int queries = kiln_sizes[0];
  const int keys = kiln_sizes[1];
  const int blocks = kiln_sizes[2];
  const int heads = kiln_sizes[3];
  const int sharers = kiln_sizes[4];
  const int size0 = kiln_sizes[5];
  const int size1 = kiln_sizes[6];
  const int size2 = kiln_sizes[7];
  const int size3 = kiln_sizes[8];
  const int size4 = kiln_sizes[9];
  const int size5 = kiln_sizes[10];
  const int size6 = kiln_sizes[11];
  const int size7 = kiln_sizes[12];
  const int size8 = kiln_sizes[13];
  const int size9 = kiln_sizes[14];
  const int size10 = kiln_sizes[15];
  const int size11 = kiln_sizes[16];
  const int size12 = kiln_sizes[17];
  const int size13 = kiln_sizes[18];
  const int size14 = kiln_sizes[19];
  const int size15 = kiln_sizes[20];
  const int size16 = kiln_sizes[21];
  const int size17 = kiln_sizes[22];
  const int size18 = kiln_sizes[23];
  const int size19 = kiln_sizes[24];
  const int size20 = kiln_sizes[25];
  const int size21 = kiln_sizes[26];
  const int size22 = kiln_sizes[27];
  const int size23 = kiln_sizes[28];
  const int size24 = kiln_sizes[29];
  const int size25 = kiln_sizes[30];
  const int size26 = kiln_sizes[31];
  const int size27 = kiln_sizes[32];
  const int size28 = kiln_sizes[33];
  const int size29 = kiln_sizes[34];
  const int size30 = kiln_sizes[35];
  const int size31 = kiln_sizes[36];
  const int size32 = kiln_sizes[37];
  const int size33 = kiln_sizes[38];
  const int size34 = kiln_sizes[39];
  const int size35 = kiln_sizes[40];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int head = job / blocks % heads, window = job / blocks / heads;
  const int key_head = head / sharers;
  const int first_query = job % blocks * 64, own_query = first_query + worker / 32 * 16 + worker % 32 / 4;
  float* const tile = kiln_shared_memory();
  const uint staged_keys = kiln_shared_address(tile), staged_values = staged_keys + 6144;

  KILN_EACH(turn, 1) {
    const int item = worker + turn * 128;
    const int wanted = first_query + item / 2, query = metal::min(wanted, queries - 1);
    float staged[8];
    KILN_EACH(part, 1) {
      const int column = item % 2 * 8 + part * 8;
      const int i6 = window * size0 + query * size1 + size2;
      const bool i7 = head < size3;
      const device float16_t* i8 = i7 ? in1 : in2;
      const int i9 = i7 ? window * size4 + query * size5 + size6 : i6;
      const bool i10 = head < size7;
      const device float16_t* i11 = i10 ? in0 : i8;
      const int i12 = i10 ? window * size8 + query * size9 + size10 : i9;
      const kiln_index i13 = kiln_index(i12 + head);
      float v3[8];
      kiln_fetch_packed(v3, i11 + (i13 * 16 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v3[e];
      KILN_EACH(e, 8) staged[part * 8 + e] = wanted == query ? x[e] : 0.0f;
    }
    kiln_stage<float16_t>(staged_keys + item / 2 * 48 + item % 2 * 16, staged);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint q[1][4];
  KILN_EACH(c, 1) kiln_hold(q[c], staged_keys + (worker / 32 * 16 + worker % 16) * 48 + c * 32 + worker % 32 / 16 * 16);
  // A finite start, so that a run of -INFINITY adds nothing instead of making a NaN.
  float sums[2][4] = {}, top[2] = { -3.402823466e38f, -3.402823466e38f }, total[2] = {};
  bool is_alive[2] = {};
  for (int first_key = 0; first_key < keys; first_key += 128) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    KILN_EACH(turn, 2) {
      const int item = worker + turn * 128;
      const int wanted = first_key + item / 2, key = metal::min(wanted, keys - 1);
      float staged[8];
      KILN_EACH(part, 1) {
        const int column = item % 2 * 8 + part * 8;
        const int i20 = window * size11 + key * size12 + size13;
        const bool i21 = key_head < size14;
        const device float16_t* i22 = i21 ? in3 : in4;
        const int i23 = i21 ? window * size15 + key * size16 + size17 : i20;
        const bool i24 = key_head < size18;
        const device float16_t* i25 = i24 ? in0 : i22;
        const int i26 = i24 ? window * size19 + key * size20 + size21 : i23;
        const kiln_index i27 = kiln_index(i26 + key_head);
        float v17[8];
        kiln_fetch_packed(v17, i25 + (i27 * 16 + column));
        float x[8]; KILN_EACH(e, 8) x[e] = v17[e];
        KILN_EACH(e, 8) staged[part * 8 + e] = wanted == key ? x[e] : 0.0f;
      }
      kiln_stage<float16_t>(staged_keys + item / 2 * 48 + item % 2 * 16, staged);
    }
    KILN_EACH(turn, 2) {
      const int item = worker + turn * 128;
      const int wanted = first_key + item / 2, key = metal::min(wanted, keys - 1);
      float staged[8];
      KILN_EACH(part, 1) {
        const int column = item % 2 * 8 + part * 8;
        const int i34 = window * size22 + key * size23 + size24;
        const bool i35 = key_head < size25;
        const device float16_t* i36 = i35 ? in5 : in6;
        const int i37 = i35 ? window * size26 + key * size27 + size28 : i34;
        const bool i38 = key_head < size29;
        const device float16_t* i39 = i38 ? in0 : i36;
        const int i40 = i38 ? window * size30 + key * size31 + size32 : i37;
        const kiln_index i41 = kiln_index(i40 + key_head);
        float v31[8];
        kiln_fetch_packed(v31, i39 + (i41 * 16 + column));
        float x[8]; KILN_EACH(e, 8) x[e] = v31[e];
        KILN_EACH(e, 8) staged[part * 8 + e] = wanted == key ? x[e] : 0.0f;
      }
      kiln_stage<float16_t>(staged_values + item / 2 * 48 + item % 2 * 16, staged);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // A softmax that is brought up to date for every 32 keys.
    _Pragma("clang loop unroll_count(1)")
    for (int first = 0; first < metal::min(128, keys - first_key); first += 32) {
      float scores[4][4] = {};
      uint held[4];
      KILN_EACH(j, 2) KILN_EACH(c, 1) {
        kiln_hold(held, staged_keys + (first + 16 * j + worker % 16) * 48 + c * 32 + worker % 32 / 16 * 16);
        KILN_EACH(n, 2) kiln_warp_multiply(scores[2 * j + n], q[c], held[n], held[n + 2]);
      }
      KILN_EACH(i, 2) {
        float highest = top[i];
        KILN_EACH(j, 4) KILN_EACH(side, 2) {
          const int wanted = first_key + first + 8 * j + worker % 4 * 2 + side;
          float score = scores[j][2 * i + side] * 0.25f;
          const int query = metal::min(own_query + 8 * i, queries - 1), key = metal::min(wanted, keys - 1);
          const kiln_index i42 = kiln_index(window);
          const kiln_index i45 = kiln_index(head);
          const kiln_index i47 = i45 * size33 + key;
          float v48[1]; KILN_EACH(e, 1) v48[e] = float(in7[i47 * 49 + query + e]);
          const kiln_index i50 = i42 * size33 + key;
          float v51[1]; KILN_EACH(e, 1) v51[e] = float(in8[i50 * 49 + query + e]);
          float v52[1]; KILN_EACH(e, 1) v52[e] = v48[0] + v51[0];
          float x[1]; KILN_EACH(e, 1) x[e] = v52[0];
          // In half, so low an entry would swamp the score, and any other term of the mask.
          x[0] = float(float16_t(x[0]));
          const bool is_swamped = x[0] < (-32768.0f) && metal::fabs(score) < 32768.0f;
          score = is_swamped ? x[0] : score + x[0];
          is_alive[i] = is_alive[i] || x[0] != -INFINITY;
          scores[j][2 * i + side] = wanted < keys ? score : -INFINITY;
          highest = metal::fmax(highest, scores[j][2 * i + side]);
        }
        KILN_EACH(level, 2) highest = metal::fmax(highest, metal::simd_shuffle_xor(highest, ushort(1 << level)));
        const float decay = metal::fast::exp(top[i] - highest);
        top[i] = highest;
        total[i] *= decay;
        KILN_EACH(c, 2) KILN_EACH(side, 2) sums[c][2 * i + side] *= decay;
        KILN_EACH(j, 4) KILN_EACH(side, 2) {
          scores[j][2 * i + side] = metal::fast::exp(scores[j][2 * i + side] - highest);
          total[i] += scores[j][2 * i + side];
        }
      }
      KILN_EACH(j, 2) {
        uint shares[4];
        KILN_EACH(n, 4) shares[n] = kiln_pair(scores[2 * j + n / 2][n % 2 * 2], scores[2 * j + n / 2][n % 2 * 2 + 1]);
        KILN_EACH(c, 1) {
          kiln_hold_transposed(held, staged_values + (first + 16 * j + worker % 16) * 48 + c * 32 + worker % 32 / 16 * 16);
          KILN_EACH(n, 2) kiln_warp_multiply(sums[2 * c + n], shares, held[2 * n], held[2 * n + 1]);
        }
      }
    }
  }

  KILN_EACH(i, 2) {
    KILN_EACH(level, 2) total[i] += metal::simd_shuffle_xor(total[i], ushort(1 << level));
    KILN_EACH(level, 2) is_alive[i] = metal::simd_shuffle_xor(int(is_alive[i]), ushort(1 << level)) || is_alive[i];
    const int query = own_query + 8 * i;
    const float factor = metal::precise::divide(1.0f, total[i]);
    if (query < queries) KILN_EACH(c, 2) KILN_EACH(part, 1) {
      const int column = 8 * c + worker % 4 * 2 + part;
      float y[2]; KILN_EACH(e, 2) y[e] = !is_alive[i] ? 0.0f : sums[c][2 * i + part + e] * factor;
      const kiln_index i53 = kiln_index(window);
      const kiln_index i54 = i53 * size34 + query;
      const kiln_index i55 = i54 * size35 + head;
      float v56[2]; KILN_EACH(e, 2) v56[e] = float(float16_t(y[e]));
      kiln_put(out0 + (i55 * 16 + column), v56);
    }
  }
