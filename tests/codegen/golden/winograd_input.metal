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
  const int images = kiln_sizes[12];
  const int steps = kiln_sizes[13];
  const int walks_across = kiln_sizes[14];
  const int size0 = kiln_sizes[15];
  const int size1 = kiln_sizes[16];
  const int size2 = kiln_sizes[17];
  const int size3 = kiln_sizes[18];
  const int size4 = kiln_sizes[19];
  const int size5 = kiln_sizes[20];
  const int size6 = kiln_sizes[21];
  const int size7 = kiln_sizes[22];
  const int size8 = kiln_sizes[23];
  const int size9 = kiln_sizes[24];
  const int size10 = kiln_sizes[25];
  const int size11 = kiln_sizes[26];

  // A team of threads has all the channels of a walk: up to `steps` tiles of one row, in one plane.
  // Each keeps the columns that neighbouring tiles share. Padding is read from the edge and then
  // zeroed, so that no branch keeps the loads apart, and an inner tile tests nothing.
  const int worker = int(thread_position_in_threadgroup.x), member = worker % size0;
  const int item = int(threadgroup_position_in_grid.x) * size1 + worker / size0;
  const int plane = item % 1, walk = item / 1;
  const int tile_row = walk / walks_across, first_tile = walk % walks_across * steps;
  const int image = metal::min(tile_row / tiles_down, images - 1);
  const int top = tile_row % tiles_down * 4 - low_y;
  const bool has_padded_rows = top < 0 || top + 6 > size_y;
  const int first_row = (tile_row * tiles_across + first_tile) * 1 + plane;
  const int tiles_left = metal::min(tiles_across - first_tile, (rows - first_row + 1 - 1) / 1);
  const int count = worker < size2 ? metal::min(steps, tiles_left) : 0;
  // A tile's range is known only once all its channels are read. So the usual one is tried, and the
  // team goes again if that was wrong. Waiting for each tile's would stall every walk.
  threadgroup float peaks[1024];
  KILN_EACH(turn, 4) peaks[turn * 256 + worker] = 0.0f;
  _Pragma("clang loop unroll_count(1)")
  for (bool is_retry = false;; is_retry = true) {
    for (int column = member * 2; count > 0 && column < size3; column += size4) {
      float tile[6][6][2], column_peaks[6];
      for (int turn = 0; turn < count; ++turn) {
        const int row = first_row + turn * 1;
        const int left = (first_tile + turn) * 4 - low_x;
        float shrink = kiln_inverse(KILN_USUAL_RANGE);
        if (is_retry) {
          float peak = 0.0f;
          for (int part = 0; part < size0; part += size5) {
            kiln_widen(peak, peaks[turn * 256 + worker - member + part]);
          }
          const float range = kiln_range(peak);
          shrink = kiln_inverse(range);
        }
        float factor[2];
        KILN_EACH(e, 2) factor[e] = in3[column + e] * (shrink * 128.0f);
        if (turn == 0 || is_retry) {
          KILN_EACH(i, 6) KILN_EACH(j, 2) {
            const int inner_y = metal::clamp(top + i, 0, size_y - 1);
            const int inner_x = metal::clamp(left + 0 + j, 0, size_x - 1);
            const kiln_index i0 = kiln_index(image);
            const kiln_index i1 = i0 * size6 + inner_y;
            const kiln_index i2 = i1 * size7 + inner_x;
            float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * size8 + column));
            const int i4 = size9 + 0;
            const kiln_index i5 = kiln_index(i4);
            const kiln_index i6 = i5 * size10 + image;
            float v7[2]; kiln_fetch(v7, in1 + (i6 * size8 + column));
            const int i8 = size11 + 0;
            const kiln_index i9 = kiln_index(i8);
            const kiln_index i10 = i9 * size10 + image;
            float v11[2]; kiln_fetch(v11, in1 + (i10 * size8 + column));
            float v12[2]; kiln_fetch_packed(v12, in2 + (column));
            float v13[2]; KILN_EACH(e, 2) v13[e] = v12[e];
            float v14[2]; KILN_EACH(e, 2) v14[e] = (v3[e] - v7[e]) * v11[e] + v13[e];
            float v15[2]; KILN_EACH(e, 2) v15[e] = v14[e] * kiln_sigmoid(v14[e]);
            float x[2]; KILN_EACH(e, 2) x[e] = v15[e];
            KILN_EACH(e, 2) tile[i][0 + j][e] = x[e] * factor[e];
          }
          if (has_padded_rows || left + 0 < 0 || left + 2 > size_x) {
            KILN_EACH(i, 6) KILN_EACH(j, 2) {
              const bool inside = uint(top + i) < uint(size_y) && uint(left + 0 + j) < uint(size_x);
              KILN_EACH(e, 2) tile[i][0 + j][e] = inside ? tile[i][0 + j][e] : 0.0f;
            }
          }
          KILN_EACH(j, 2) {
            column_peaks[0 + j] = 0.0f;
            KILN_EACH(i, 6) KILN_EACH(e, 2) kiln_widen(column_peaks[0 + j], tile[i][0 + j][e]);
          }
          KILN_EACH(run, 2) KILN_EACH(e, 2) {
            float line[6]; KILN_EACH(k, 6) line[k] = tile[k][0 + run][e];
            kiln_to_points(line);
            KILN_EACH(k, 6) tile[k][0 + run][e] = line[k];
          }
        }
        KILN_EACH(i, 6) KILN_EACH(j, 4) {
          const int inner_y = metal::clamp(top + i, 0, size_y - 1);
          const int inner_x = metal::clamp(left + 2 + j, 0, size_x - 1);
          const kiln_index i0 = kiln_index(image);
          const kiln_index i1 = i0 * size6 + inner_y;
          const kiln_index i2 = i1 * size7 + inner_x;
          float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * size8 + column));
          const int i4 = size9 + 0;
          const kiln_index i5 = kiln_index(i4);
          const kiln_index i6 = i5 * size10 + image;
          float v7[2]; kiln_fetch(v7, in1 + (i6 * size8 + column));
          const int i8 = size11 + 0;
          const kiln_index i9 = kiln_index(i8);
          const kiln_index i10 = i9 * size10 + image;
          float v11[2]; kiln_fetch(v11, in1 + (i10 * size8 + column));
          float v12[2]; kiln_fetch_packed(v12, in2 + (column));
          float v13[2]; KILN_EACH(e, 2) v13[e] = v12[e];
          float v14[2]; KILN_EACH(e, 2) v14[e] = (v3[e] - v7[e]) * v11[e] + v13[e];
          float v15[2]; KILN_EACH(e, 2) v15[e] = v14[e] * kiln_sigmoid(v14[e]);
          float x[2]; KILN_EACH(e, 2) x[e] = v15[e];
          KILN_EACH(e, 2) tile[i][2 + j][e] = x[e] * factor[e];
        }
        if (has_padded_rows || left + 2 < 0 || left + 6 > size_x) {
          KILN_EACH(i, 6) KILN_EACH(j, 4) {
            const bool inside = uint(top + i) < uint(size_y) && uint(left + 2 + j) < uint(size_x);
            KILN_EACH(e, 2) tile[i][2 + j][e] = inside ? tile[i][2 + j][e] : 0.0f;
          }
        }
        KILN_EACH(j, 4) {
          column_peaks[2 + j] = 0.0f;
          KILN_EACH(i, 6) KILN_EACH(e, 2) kiln_widen(column_peaks[2 + j], tile[i][2 + j][e]);
        }
        KILN_EACH(run, 4) KILN_EACH(e, 2) {
          float line[6]; KILN_EACH(k, 6) line[k] = tile[k][2 + run][e];
          kiln_to_points(line);
          KILN_EACH(k, 6) tile[k][2 + run][e] = line[k];
        }
        if (!is_retry) {
          float peak = peaks[turn * 256 + worker];
          KILN_EACH(j, 6) kiln_widen(peak, column_peaks[j] * 4.0f);
          peaks[turn * 256 + worker] = peak;
        }
        KILN_EACH(j, 2) column_peaks[j] = column_peaks[4 + j];
        KILN_EACH(i, 6) {
          float points[6][2];
          KILN_EACH(j, 6) KILN_EACH(e, 2) points[j][e] = tile[i][j][e];
          KILN_EACH(j, 2) KILN_EACH(e, 2) tile[i][j][e] = points[4 + j][e];
          KILN_EACH(run, 1) KILN_EACH(e, 2) {
            float line[6]; KILN_EACH(k, 6) line[k] = points[k][e];
            kiln_to_points(line);
            KILN_EACH(k, 6) points[k][e] = line[k];
          }
          KILN_EACH(j, 6) {
            const kiln_index at = (kiln_index(i * 6 + j) * rows + row) * size3 + column;
            kiln_put(out0 + at, points[j]);
          }
        }
      }
    }
    if (is_retry) break;

    KILN_EACH(turn, 4) {
      float peak = peaks[turn * 256 + worker];
      for (int reach = 1; reach < size5; reach *= 2) {
        kiln_widen(peak, metal::simd_shuffle_xor(peak, ushort(reach)));
      }
      peaks[turn * 256 + worker] = peak;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    bool is_usual = true;
    for (int turn = 0; turn < count; ++turn) {
      float peak = 0.0f;
      for (int part = 0; part < size0; part += size5) {
        kiln_widen(peak, peaks[turn * 256 + worker - member + part]);
      }
      const float range = kiln_range(peak);
      if (member == 0) out1[first_row + turn * 1] = peak > 0.0f ? range : 0.0f;
      is_usual = is_usual && range == KILN_USUAL_RANGE;
    }
    if (is_usual) break;
  }
