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
  const int size36 = kiln_sizes[41];
  const int size37 = kiln_sizes[42];
  const int size38 = kiln_sizes[43];
  const int size39 = kiln_sizes[44];
  const int size40 = kiln_sizes[45];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int head = job / blocks % heads, window = job / blocks / heads;
  const int key_head = head / sharers;
  // The threads of a team share a query, and take its vectors in turn.
  const int first_query = job % blocks * 64 + worker / 1;
  const int first_column = worker % 1 * 8;
  // Queries past the end repeat the last one, and are not stored.
  float q[1][16], sums[1][16], top[1], total[1];
  bool is_alive[1];
  KILN_EACH(i, 1) {
    const int query = metal::min(first_query + i * 64, queries - 1);
    KILN_EACH(part, 2) {
      const int column = first_column + part * 8;
      const int i6 = window * size0 + query * size1 + size2;
      const bool i7 = head < size3;
      const device float16_t* i8 = i7 ? in1 : in2;
      const int i9 = i7 ? window * size4 + query * size5 + size6 : i6;
      const bool i10 = head < size7;
      const device float16_t* i11 = i10 ? in0 : i8;
      const int i12 = i10 ? window * size8 + query * size9 + size10 : i9;
      const kiln_index i13 = kiln_index(i12 + head);
      float v3[8];
      kiln_fetch_packed(v3, i11 + (i13 * size11 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v3[e];
      KILN_EACH(e, 8) q[i][part * 8 + e] = x[e] * 0.25f;
    }
    KILN_EACH(c, 16) sums[i][c] = 0.0f;
    // A finite start, so that a run of -INFINITY adds nothing instead of making a NaN.
    top[i] = -3.402823466e38f;
    total[i] = 0.0f;
    is_alive[i] = false;
  }

  threadgroup float staged_keys[512];
  threadgroup float staged_values[512];
  for (int first_key = 0; first_key < keys; first_key += 32) {
    for (int item = worker; item < 64; item += 64) {
      const int wanted = first_key + item / 2, column = item % 2 * 8;
      const int key = metal::min(wanted, keys - 1);
      const int i20 = window * size12 + key * size13 + size14;
      const bool i21 = key_head < size15;
      const device float16_t* i22 = i21 ? in3 : in4;
      const int i23 = i21 ? window * size16 + key * size17 + size18 : i20;
      const bool i24 = key_head < size19;
      const device float16_t* i25 = i24 ? in0 : i22;
      const int i26 = i24 ? window * size20 + key * size21 + size22 : i23;
      const kiln_index i27 = kiln_index(i26 + key_head);
      float v17[8];
      kiln_fetch_packed(v17, i25 + (i27 * size23 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v17[e];
      KILN_EACH(e, 8) staged_keys[item * 8 + e] = wanted == key ? x[e] : 0.0f;
    }
    for (int item = worker; item < 64; item += 64) {
      const int wanted = first_key + item / 2, column = item % 2 * 8;
      const int key = metal::min(wanted, keys - 1);
      const int i34 = window * size24 + key * size25 + size26;
      const bool i35 = key_head < size27;
      const device float16_t* i36 = i35 ? in5 : in6;
      const int i37 = i35 ? window * size28 + key * size29 + size30 : i34;
      const bool i38 = key_head < size31;
      const device float16_t* i39 = i38 ? in0 : i36;
      const int i40 = i38 ? window * size32 + key * size33 + size34 : i37;
      const kiln_index i41 = kiln_index(i40 + key_head);
      float v31[8];
      kiln_fetch_packed(v31, i39 + (i41 * size35 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v31[e];
      KILN_EACH(e, 8) staged_values[item * 8 + e] = wanted == key ? x[e] : 0.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // A softmax that is brought up to date for every few keys.
    _Pragma("clang loop unroll_count(1)")
    for (int first = 0; first < metal::min(32, keys - first_key); first += 4) {
      float scores[1][4];
      KILN_EACH(i, 1) KILN_EACH(j, 4) scores[i][j] = 0.0f;
      KILN_EACH(j, 4) KILN_EACH(c, 16) {
        const float shared_key = staged_keys[(first + j) * 16 + first_column + c / 8 * 8 + c % 8];
        KILN_EACH(i, 1) scores[i][j] += q[i][c] * shared_key;
      }
      KILN_EACH(i, 1) {
        float highest = top[i];
        KILN_EACH(j, 4) {
          const int query = metal::min(first_query + i * 64, queries - 1);
          const int key = metal::min(first_key + first + j, keys - 1);
          const kiln_index i42 = kiln_index(window);
          const kiln_index i45 = kiln_index(head);
          const kiln_index i47 = i45 * size36 + key;
          float v48[1]; KILN_EACH(e, 1) v48[e] = float(in7[i47 * size37 + query + e]);
          const kiln_index i50 = i42 * size36 + key;
          float v51[1]; KILN_EACH(e, 1) v51[e] = float(in8[i50 * size37 + query + e]);
          float v52[1]; KILN_EACH(e, 1) v52[e] = v48[0] + v51[0];
          float x[1]; KILN_EACH(e, 1) x[e] = v52[0];
          // In half, so low an entry would swamp the score, and any other term of the mask.
          x[0] = float(float16_t(x[0]));
          const bool is_swamped = x[0] < (-32768.0f) && metal::fabs(scores[i][j]) < 32768.0f;
          scores[i][j] = is_swamped ? x[0] : scores[i][j] + x[0];
          is_alive[i] = is_alive[i] || x[0] != -INFINITY;
          scores[i][j] = first_key + first + j < keys ? scores[i][j] : -INFINITY;
          highest = metal::fmax(highest, scores[i][j]);
        }
        const float decay = metal::fast::exp(top[i] - highest);
        top[i] = highest;
        total[i] *= decay;
        KILN_EACH(c, 16) sums[i][c] *= decay;
        KILN_EACH(j, 4) {
          scores[i][j] = metal::fast::exp(scores[i][j] - highest);
          total[i] += scores[i][j];
        }
      }
      KILN_EACH(j, 4) KILN_EACH(c, 16) {
        const float shared_value = staged_values[(first + j) * 16 + first_column + c / 8 * 8 + c % 8];
        KILN_EACH(i, 1) sums[i][c] += scores[i][j] * shared_value;
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  KILN_EACH(i, 1) if (first_query + i * 64 < queries) {
    const int query = first_query + i * 64;
    const float factor = metal::precise::divide(1.0f, total[i]);
    KILN_EACH(part, 2) {
      const int column = first_column + part * 8;
      float y[8]; KILN_EACH(e, 8) y[e] = !is_alive[i] ? 0.0f : sums[i][part * 8 + e] * factor;
      const kiln_index i53 = kiln_index(window);
      const kiln_index i54 = i53 * size38 + query;
      const kiln_index i55 = i54 * size39 + head;
      float v56[8]; KILN_EACH(e, 8) v56[e] = float(float16_t(y[e]));
      kiln_put(out0 + (i55 * size40 + column), v56);
    }
  }
