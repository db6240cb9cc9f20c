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
  const int size0 = kiln_sizes[12];
  const int size1 = kiln_sizes[13];
  const int size2 = kiln_sizes[14];
  const int size3 = kiln_sizes[15];
  const int size4 = kiln_sizes[16];
  const int size5 = kiln_sizes[17];
  const int size6 = kiln_sizes[18];
  const int size7 = kiln_sizes[19];
  const int size8 = kiln_sizes[20];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / 1 / blocks;
  const int block = job / 1 % blocks;
  const int first_column = job % 1 * 12;
  const int column = first_column + worker % 3 * 4;
  const int thread_row = worker / 3;

  const int at_z = block / (tiles_down * tiles_across);
  const int top = block / tiles_across % tiles_down * 8, left = block % tiles_across * 16;

  const int slice = worker / 32 % 2, sharer = worker / 32 / 2;
  const int own_x = worker % 16, own_y = worker % 32 / 16 * 4;

  threadgroup float tile[2160];
  float sums[4][6];
  KILN_EACH(i, 4) KILN_EACH(o, 6) sums[i][o] = 0.0f;

  for (int tap = 0; tap < 2; ++tap) {
    const int inner_z = at_z + tap - low_z;
    if (uint(inner_z) >= uint(size_z)) continue;
    for (int first = 0; first < 40; first += 8) {
      // Each element of the tile and its halo goes through the prologue once.
      const int channel = first + worker % 1 * 8;
      const int inner_c = metal::min(channel, 32);
      _Pragma("clang loop unroll_count(4)")
      for (int pixel = worker / 1; pixel < 180; pixel += 128) {
        const int outer_y = top + pixel / 18 - low_y, outer_x = left + pixel % 18 - low_x;
        const int inner_y = metal::clamp(outer_y, 0, size_y - 1), inner_x = metal::clamp(outer_x, 0, size_x - 1);
        const bool inside = inner_y == outer_y && inner_x == outer_x && inner_c == channel;
        const kiln_index i0 = kiln_index(image);
        const kiln_index i1 = i0 * size0 + inner_z;
        const kiln_index i2 = i1 * size1 + inner_y;
        const kiln_index i3 = i2 * size2 + inner_x;
        float v4[8]; kiln_fetch_packed(v4, in0 + (i3 * 40 + inner_c));
        const int i5 = size3 + 0;
        const kiln_index i6 = kiln_index(i5);
        const kiln_index i7 = i6 * size4 + image;
        float v8[8]; kiln_fetch(v8, in1 + (i7 * 40 + inner_c));
        const int i9 = size5 + 0;
        const kiln_index i10 = kiln_index(i9);
        const kiln_index i11 = i10 * size4 + image;
        float v12[8]; kiln_fetch(v12, in1 + (i11 * 40 + inner_c));
        float v13[8]; kiln_fetch_packed(v13, in2 + (inner_c));
        float v14[8]; KILN_EACH(e, 8) v14[e] = v13[e];
        float v15[8]; KILN_EACH(e, 8) v15[e] = (v4[e] - v8[e]) * v12[e] + v14[e];
        float x[8]; KILN_EACH(e, 8) x[e] = v15[e];
        KILN_EACH(e, 8) tile[pixel * 12 + worker % 1 * 8 + e] = inside ? x[e] : 0.0f;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      for (int four = sharer; four < metal::min(2, 10 - first / 4); four += 2) {
        const int own_weights = ((job % 1 * 2 + slice) * 2 + tap) * 10 + first / 4 + four;
        KILN_UNROLL
        for (int dx = 0; dx < 3; ++dx) {
          float under[6][4];
          KILN_EACH(i, 6) KILN_EACH(c, 4) {
            under[i][c] = tile[((own_y + i) * 18 + own_x + dx) * 12 + 4 * four + c];
          }
          KILN_EACH(dy, 3) {
            float weight[24];
            kiln_fetch(weight, in3 + ((own_weights * 3 + dx) * 3 + dy) * 24);
            KILN_EACH(c, 4) KILN_EACH(i, 4) KILN_EACH(o, 6) {
              sums[i][o] += under[i + dy][c] * weight[c * 6 + o];
            }
          }
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  const bool active = column < 12 && thread_row < 42;
  float count = 0.0f, around[1][3];
  KILN_EACH(u, 1) kiln_clear(around[u]);

  _Pragma("clang loop unroll_count(1)")
  for (int first_y = 0; first_y < 8; first_y += 4) {
    if (first_y > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    if (uint(own_y - first_y) < 4u) {
      KILN_EACH(i, 4) KILN_EACH(o, 6) {
        tile[(((own_y - first_y + i) * 16 + own_x) * 2 + sharer) * 12 + slice * 6 + o] = sums[i][o];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int pixel = thread_row; pixel < (active ? 64 : 0); pixel += 42) {
      const int at_y = top + first_y + pixel / 16, at_x = left + pixel % 16;
      if (at_y >= results_y || at_x >= results_x) continue;
      float y[4];
      KILN_EACH(e, 4) {
        y[e] = 0.0f;
        KILN_EACH(s, 2) y[e] += tile[(pixel * 2 + s) * 12 + column - first_column + e];
      }
      const kiln_index i16 = kiln_index(image);
      const kiln_index i17 = i16 * size6 + at_z;
      const kiln_index i18 = i17 * size7 + at_y;
      const kiln_index i19 = i18 * size8 + at_x;
      float v20[4]; KILN_EACH(e, 4) v20[e] = float(float16_t(y[e]));
      kiln_put(out0 + (i19 * 12 + column), v20);
      float x[4]; KILN_EACH(e, 4) x[e] = v20[e];
      KILN_EACH(u, 1) kiln_add_around<4>(around[u], x, u * 4, count == 0.0f);
      count += 4.0f;
    }
  }
  float moments[1][3];
  KILN_EACH(u, 1) kiln_clear(moments[u]);
  KILN_EACH(u, 1) kiln_merge_around(moments[u], around[u], count);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(f, 3) tile[f * 128 + worker] = moments[f / 3][f % 3];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(turn, 1) {
    const int own = (turn * 128 + worker) / 32;
    const int giver = own % 3, u = metal::min(own / 3, 0);
    float merged[3];
    kiln_clear(merged);
    for (int r = worker % 32; r < 42; r += 32) {
      float other[3];
      KILN_EACH(f, 3) other[f] = tile[(3 * u + f) * 128 + r * 3 + giver];
      kiln_merge(merged, other);
    }
    for (int reach = 1; reach < 32; reach *= 2) {
      float other[KILN_FIELDS];
      KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(merged[f], ushort(reach));
      kiln_merge(merged, other);
    }
    const int output = first_column + giver * 4 + u * 4;
    if (own < 3 && worker % 32 == 0 && output < 12) {
      const kiln_index of_unit = kiln_index(image) * 3 + output % 12 / 4;
      KILN_EACH(f, 3) out1[((of_unit * blocks + block) * 1 + output / 12) * 3 + f] = merged[f];
    }
  }
