  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int size_z = kiln_sizes[2];
  const int results_z = kiln_sizes[3];
  const int low_z = kiln_sizes[4];
  const int size_y = kiln_sizes[5];
  const int results_y = kiln_sizes[6];
  const int low_y = kiln_sizes[7];
  const int size_x = kiln_sizes[8];
  const int results_x = kiln_sizes[9];
  const int low_x = kiln_sizes[10];
  const int tiles_down = kiln_sizes[11];
  const int tiles_across = kiln_sizes[12];
  const int rows = kiln_sizes[13];
  const int images = kiln_sizes[14];
  const int steps = kiln_sizes[15];
  const int walks_across = kiln_sizes[16];
  const int size0 = kiln_sizes[17];
  const int size1 = kiln_sizes[18];
  const int size2 = kiln_sizes[19];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;

  const int column = int(item % 12) * 2;
  const int plane = int(item / 12 % 1);
  const int walk = int(item / 12 / 1);
  const int tile_row = walk / walks_across, first_tile = walk % walks_across * steps;
  const int image = metal::min(tile_row / tiles_down, images - 1);
  const int top = tile_row % tiles_down * 4 - low_y;
  int left = first_tile * 4 - low_x;
  const float range = kiln_range(in3[image]);
  // The inverse of a power of two is exact, and takes no division.
  const float shrink = as_type<float>(0x7f000000 - as_type<int>(range)) * 128.0f;
  // A thread walks along some tiles, and keeps the columns that neighbours share. Padding is read
  // from the edge and then zeroed, so that no branch keeps the loads apart.
  float tile[6][6][2];
  KILN_EACH(i, 6) KILN_EACH(j, 2) {
    const int inner_y = metal::clamp(top + i, 0, size_y - 1);
    const int inner_x = metal::clamp(left + 0 + j, 0, size_x - 1);
    const bool inside = inner_y == top + i && inner_x == left + 0 + j;
    const kiln_index i0 = kiln_index(image);
    const kiln_index i1 = i0 * size0 + inner_y;
    const kiln_index i2 = i1 * size1 + inner_x;
    float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * 24 + column));
    const int i4 = 0 + 0;
    const kiln_index i5 = kiln_index(i4);
    const kiln_index i6 = i5 * size2 + image;
    float v7[2]; kiln_fetch(v7, in1 + (i6 * 24 + column));
    const int i8 = 1 + 0;
    const kiln_index i9 = kiln_index(i8);
    const kiln_index i10 = i9 * size2 + image;
    float v11[2]; kiln_fetch(v11, in1 + (i10 * 24 + column));
    float v12[2]; kiln_fetch_packed(v12, in2 + (column));
    float v13[2]; KILN_EACH(e, 2) v13[e] = v12[e];
    float v14[2]; KILN_EACH(e, 2) v14[e] = (v3[e] - v7[e]) * v11[e] + v13[e];
    float v15[2]; KILN_EACH(e, 2) v15[e] = v14[e] * kiln_sigmoid(v14[e]);
    float x[2]; KILN_EACH(e, 2) x[e] = v15[e];
    KILN_EACH(e, 2) tile[i][0 + j][e] = inside ? x[e] * shrink : 0.0f;
  }
  KILN_EACH(run, 2) KILN_EACH(e, 2) {
    float line[6]; KILN_EACH(k, 6) line[k] = tile[k][0 + run][e];
    kiln_to_points(line);
    KILN_EACH(k, 6) tile[k][0 + run][e] = line[k];
  }
  for (int t = first_tile; t < metal::min(first_tile + steps, tiles_across); ++t, left += 4) {
    const int row = (tile_row * tiles_across + t) * 1 + plane;
    if (row >= rows) break;
    KILN_EACH(i, 6) KILN_EACH(j, 4) {
      const int inner_y = metal::clamp(top + i, 0, size_y - 1);
      const int inner_x = metal::clamp(left + 2 + j, 0, size_x - 1);
      const bool inside = inner_y == top + i && inner_x == left + 2 + j;
      const kiln_index i0 = kiln_index(image);
      const kiln_index i1 = i0 * size0 + inner_y;
      const kiln_index i2 = i1 * size1 + inner_x;
      float v3[2]; kiln_fetch_packed(v3, in0 + (i2 * 24 + column));
      const int i4 = 0 + 0;
      const kiln_index i5 = kiln_index(i4);
      const kiln_index i6 = i5 * size2 + image;
      float v7[2]; kiln_fetch(v7, in1 + (i6 * 24 + column));
      const int i8 = 1 + 0;
      const kiln_index i9 = kiln_index(i8);
      const kiln_index i10 = i9 * size2 + image;
      float v11[2]; kiln_fetch(v11, in1 + (i10 * 24 + column));
      float v12[2]; kiln_fetch_packed(v12, in2 + (column));
      float v13[2]; KILN_EACH(e, 2) v13[e] = v12[e];
      float v14[2]; KILN_EACH(e, 2) v14[e] = (v3[e] - v7[e]) * v11[e] + v13[e];
      float v15[2]; KILN_EACH(e, 2) v15[e] = v14[e] * kiln_sigmoid(v14[e]);
      float x[2]; KILN_EACH(e, 2) x[e] = v15[e];
      KILN_EACH(e, 2) tile[i][2 + j][e] = inside ? x[e] * shrink : 0.0f;
    }
    KILN_EACH(run, 4) KILN_EACH(e, 2) {
      float line[6]; KILN_EACH(k, 6) line[k] = tile[k][2 + run][e];
      kiln_to_points(line);
      KILN_EACH(k, 6) tile[k][2 + run][e] = line[k];
    }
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
        const kiln_index at = (kiln_index(i * 6 + j) * rows + row) * 24 + column;
        kiln_put(out0 + at, points[j]);
      }
    }
  }
