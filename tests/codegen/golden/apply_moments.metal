  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
  const int size4 = kiln_sizes[6];
  const int size5 = kiln_sizes[7];
  const int size6 = kiln_sizes[8];
  const int size7 = kiln_sizes[9];
  const int size8 = kiln_sizes[10];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / size0 / blocks;
  const int block = job / size0 % blocks;
  const int first_column = job % size0 * size1;
  const int column = first_column + worker % size2 * 8;
  const int thread_row = worker / size2;

  if (column >= size3 || thread_row >= size4) return;

  float v7[8]; kiln_fetch_packed(v7, in2 + (column));
  float gain[8]; KILN_EACH(e, 8) gain[e] = v7[e];
  float v8[8]; kiln_fetch_packed(v8, in2 + (column));
  float shift[8]; KILN_EACH(e, 8) shift[e] = v8[e];
  float centre[8];
  KILN_EACH(e, 8) {
    const kiln_index segment = kiln_index(image) * 9 + (column + e) / size5;
    centre[e] = in0[2 * segment];
    gain[e] *= in0[2 * segment + 1];
  }

  const int first_row = block * size6;
  const int block_rows = metal::min(size6, rows - first_row);
  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < block_rows; r += size4) {
    const kiln_index row = kiln_index(image) * rows + first_row + r;
    float v6[8]; kiln_fetch(v6, in1 + (row * size7 + column));
    float x[8]; KILN_EACH(e, 8) x[e] = v6[e];
    float y[8]; KILN_EACH(e, 8) y[e] = (x[e] - centre[e]) * gain[e] + shift[e];
    float v15[8]; KILN_EACH(e, 8) v15[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * size8 + column), v15);
  }
