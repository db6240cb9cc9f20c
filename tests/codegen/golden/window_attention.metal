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
      const kiln_index i0 = kiln_index(window);
      const kiln_index i1 = i0 * size0 + query;
      const int i3 = size1 + head;
      const kiln_index i4 = i1 * size2 + i3;
      float v5[8]; kiln_fetch_packed(v5, in0 + (i4 * size3 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v5[e];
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
      const kiln_index i6 = kiln_index(window);
      const kiln_index i7 = i6 * size4 + key;
      const int i9 = size5 + key_head;
      const kiln_index i10 = i7 * size6 + i9;
      float v11[8]; kiln_fetch_packed(v11, in0 + (i10 * size7 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v11[e];
      KILN_EACH(e, 8) staged_keys[item * 8 + e] = wanted == key ? x[e] : 0.0f;
    }
    for (int item = worker; item < 64; item += 64) {
      const int wanted = first_key + item / 2, column = item % 2 * 8;
      const int key = metal::min(wanted, keys - 1);
      const kiln_index i12 = kiln_index(window);
      const kiln_index i13 = i12 * size8 + key;
      const int i15 = size9 + key_head;
      const kiln_index i16 = i13 * size10 + i15;
      float v17[8]; kiln_fetch_packed(v17, in0 + (i16 * size11 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v17[e];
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
          const kiln_index i18 = kiln_index(window);
          const kiln_index i21 = kiln_index(head);
          const kiln_index i23 = i21 * size12 + key;
          float v24[1]; KILN_EACH(e, 1) v24[e] = float(in1[i23 * size13 + query + e]);
          const kiln_index i26 = i18 * size12 + key;
          float v27[1]; KILN_EACH(e, 1) v27[e] = float(in2[i26 * size13 + query + e]);
          float v28[1]; KILN_EACH(e, 1) v28[e] = v24[0] + v27[0];
          float x[1]; KILN_EACH(e, 1) x[e] = v28[0];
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
      const kiln_index i29 = kiln_index(window);
      const kiln_index i30 = i29 * size14 + query;
      const kiln_index i31 = i30 * size15 + head;
      float v32[8]; KILN_EACH(e, 8) v32[e] = float(float16_t(y[e]));
      kiln_put(out0 + (i31 * size16 + column), v32);
    }
  }
