  const int size_z = kiln_sizes[0];
  const int results_z = kiln_sizes[1];
  const int low_z = kiln_sizes[2];
  const int size_y = kiln_sizes[3];
  const int results_y = kiln_sizes[4];
  const int low_y = kiln_sizes[5];
  const int size_x = kiln_sizes[6];
  const int results_x = kiln_sizes[7];
  const int low_x = kiln_sizes[8];
  const int images = kiln_sizes[9];
  const int planes = kiln_sizes[10];
  const int blocks = kiln_sizes[11];
  const int runs = kiln_sizes[12];
  const int runs_across = kiln_sizes[13];
  const int size0 = kiln_sizes[14];
  const int size1 = kiln_sizes[15];
  const int size2 = kiln_sizes[16];
  const int size3 = kiln_sizes[17];
  const int size4 = kiln_sizes[18];
  const int size5 = kiln_sizes[19];
  const int worker = int(thread_position_in_threadgroup.x);
  const kiln_index item = kiln_index(threadgroup_position_in_grid.x) * 16 + worker % 16;
  const kiln_index series = item / 3, image = series / blocks;
  const int block = int(series - image * blocks);
  const int column = int(item % 3) * 8;
  const int thread_row = worker / 16;

  const int run = block * 16 + thread_row;
  if (image < images && run < runs) {
    const int at_x = run % runs_across * 4, line = run / runs_across;
    const int at_y = line % results_y;
    const int plane = int(image) * planes + line / results_y;
    const int at_image = plane / results_z, at_z = plane % results_z;
    float sums[4][8];
    KILN_EACH(i, 4) KILN_EACH(e, 8) sums[i][e] = 0.0f;

    _Pragma("clang loop unroll_count(1)")
    for (int tap = 0; tap < 9; ++tap) {
      const int inner_z = at_z * 1 - low_z + tap / 3 * 1;
      const int inner_y = at_y * 2 - low_y + tap % 3 * 1;
      if (uint(inner_z) >= uint(size_z) || uint(inner_y) >= uint(size_y)) continue;
      float weights[3][8];
      KILN_EACH(dx, 3) {
        const int product = tap * 3 + dx;
        float v2[8]; kiln_fetch_packed(v2, in0 + (product * 24 + column));
        float weight[8]; KILN_EACH(e, 8) weight[e] = v2[e];
        KILN_EACH(e, 8) weights[dx][e] = weight[e];
      }
      // Each element of the line is read once, for all the windows that cover it.
      KILN_EACH(along, 6) {
        const int outer_x = at_x * 1 - low_x + along;
        const int inner_x = metal::clamp(outer_x, 0, size_x - 1);
        const kiln_index i3 = kiln_index(at_image);
        const kiln_index i4 = i3 * size0 + inner_z;
        const kiln_index i5 = i4 * size1 + inner_y;
        const kiln_index i6 = i5 * size2 + inner_x;
        float v7[8]; kiln_fetch_packed(v7, in1 + (i6 * 24 + column));
        float x[8]; KILN_EACH(e, 8) x[e] = v7[e];
        KILN_EACH(e, 8) x[e] = inner_x == outer_x ? x[e] : 0.0f;
        KILN_EACH(i, 4) KILN_EACH(dx, 3) if (i * 1 + dx == along) {
          KILN_EACH(e, 8) sums[i][e] += weights[dx][e] * x[e];
        }
      }
    }

    KILN_EACH(i, 4) if (at_x + i < results_x) {
      float y[8]; KILN_EACH(e, 8) y[e] = sums[i][e];
      const int i8 = at_x + i;
      const kiln_index i9 = kiln_index(at_image);
      const kiln_index i10 = i9 * size3 + at_z;
      const kiln_index i11 = i10 * size4 + at_y;
      const kiln_index i12 = i11 * size5 + i8;
      float v13[8]; KILN_EACH(e, 8) v13[e] = float(float16_t(y[e]));
      kiln_put(out0 + (i12 * 24 + column), v13);
    }
  }
