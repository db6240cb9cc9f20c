  const int size_z = kiln_sizes[0];
  const int results_z = kiln_sizes[1];
  const int low_z = kiln_sizes[2];
  const int size_y = kiln_sizes[3];
  const int results_y = kiln_sizes[4];
  const int low_y = kiln_sizes[5];
  const int size_x = kiln_sizes[6];
  const int results_x = kiln_sizes[7];
  const int low_x = kiln_sizes[8];
  const int tiles_down = kiln_sizes[9];
  const int tiles_across = kiln_sizes[10];
  const int rows = kiln_sizes[11];
  const int pieces = kiln_sizes[12];
  const int blocks = kiln_sizes[13];
  const int steps = kiln_sizes[14];
  const int size0 = kiln_sizes[15];
  const int size1 = kiln_sizes[16];
  const int size2 = kiln_sizes[17];
  const int size3 = kiln_sizes[18];
  const int size4 = kiln_sizes[19];
  const int size5 = kiln_sizes[20];
  const int size6 = kiln_sizes[21];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / size0 / blocks;
  const int block = job / size0 % blocks;
  const int first_column = job % size0 * 24;
  const int column = first_column + worker % 12 * 2;
  const int thread_row = worker / 12;

  const int tiles = tiles_down * tiles_across;
  const bool active = column < size1 && thread_row < 21;
  const int first_piece = block * steps * 21;
  const int block_pieces = active ? metal::min(steps * 21, pieces - first_piece) : 0;
  float scale[2];
  KILN_EACH(e, 2) scale[e] = active ? in1[column + e] : 0.0f;
  float moments[1][3];
  KILN_EACH(u, 1) kiln_clear(moments[u]);

  for (int turn = 0; turn < steps; ++turn) {
    const int r = turn * 21 + thread_row;
    bool is_live = r < block_pieces;
    if (!is_live) break;
    const int piece = is_live ? first_piece + r : 0;
    float tile[6][6][2];
    const int place = piece, row = image * tiles + place;
    KILN_EACH(i, 6) KILN_EACH(j, 6) {
      const kiln_index at = (kiln_index(i * 6 + j) * rows + row) * size1 + column;
      kiln_fetch(tile[i][j], in3 + at);
    }
    const int top = is_live ? place / tiles_across * 4 : results_y, left = place % tiles_across * 4;
    float range = in2[row];
    float grow[2]; KILN_EACH(e, 2) grow[e] = scale[e] * range;
    KILN_EACH(run, 6) KILN_EACH(e, 2) {
      float line[6]; KILN_EACH(k, 6) line[k] = tile[run][k][e];
      kiln_from_points<4>(line);
      KILN_EACH(k, 6) tile[run][k][e] = line[k];
    }
    KILN_EACH(run, 4) KILN_EACH(e, 2) {
      float line[6]; KILN_EACH(k, 6) line[k] = tile[k][run][e];
      kiln_from_points<4>(line);
      KILN_EACH(k, 6) tile[k][run][e] = line[k];
    }
    float count = 0.0f, around[1][3];
    KILN_EACH(u, 1) kiln_clear(around[u]);
    if (top + 4 <= results_y && left + 4 <= results_x) {
      KILN_EACH(i, 4) KILN_EACH(j, 4) {
        const int at_y = top + i, at_x = left + j;
        float y[2]; KILN_EACH(e, 2) y[e] = tile[i][j][e] * grow[e];
        const kiln_index i0 = kiln_index(image);
        const kiln_index i1 = i0 * size2 + at_y;
        const kiln_index i2 = i1 * size3 + at_x;
        float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * size4 + column));
        float v4[2]; KILN_EACH(e, 2) v4[e] = float(float16_t(y[e] + v3[e]));
        kiln_put(out0 + (i2 * size4 + column), v4);
        float x[2]; KILN_EACH(e, 2) x[e] = v4[e];
        KILN_EACH(u, 1) kiln_add_around<2>(around[u], x, u * 2, count == 0.0f);
        count += 2.0f;
      }
    } else {
      KILN_EACH(i, 4) KILN_EACH(j, 4) {
        const int at_y = top + i, at_x = left + j;
        if (at_y >= results_y || at_x >= results_x) continue;
        float y[2]; KILN_EACH(e, 2) y[e] = tile[i][j][e] * grow[e];
        const kiln_index i0 = kiln_index(image);
        const kiln_index i1 = i0 * size2 + at_y;
        const kiln_index i2 = i1 * size3 + at_x;
        float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * size4 + column));
        float v4[2]; KILN_EACH(e, 2) v4[e] = float(float16_t(y[e] + v3[e]));
        kiln_put(out0 + (i2 * size4 + column), v4);
        float x[2]; KILN_EACH(e, 2) x[e] = v4[e];
        KILN_EACH(u, 1) kiln_add_around<2>(around[u], x, u * 2, count == 0.0f);
        count += 2.0f;
      }
    }
    KILN_EACH(u, 1) kiln_merge_around(moments[u], around[u], count);
  }
  threadgroup float scratch[768];
  KILN_EACH(f, 3) scratch[f * 256 + worker] = moments[f / 3][f % 3];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(turn, 1) {
    const int own = (turn * 256 + worker) / 16;
    const int giver = own % 12, u = metal::min(own / 12, 0);
    float merged[3];
    kiln_clear(merged);
    for (int r = worker % 16; r < 21; r += 16) {
      float other[3];
      KILN_EACH(f, 3) other[f] = scratch[(3 * u + f) * 256 + r * 12 + giver];
      kiln_merge(merged, other);
    }
    for (int reach = 1; reach < 16; reach *= 2) {
      float other[KILN_FIELDS];
      KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(merged[f], ushort(reach));
      kiln_merge(merged, other);
    }
    const int output = first_column + giver * 2 + u * 2;
    if (own < 12 && worker % 16 == 0 && output < size1) {
      const kiln_index of_unit = kiln_index(image) * size5 + output % size6 / 2;
      KILN_EACH(f, 3) out1[((of_unit * blocks + block) * 1 + output / size6) * 3 + f] = merged[f];
    }
  }
