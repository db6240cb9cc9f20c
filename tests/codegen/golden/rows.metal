  const int rows = kiln_sizes[0];
  const int size0 = kiln_sizes[1];
  const int size1 = kiln_sizes[2];
  const int size2 = kiln_sizes[3];
  const int size3 = kiln_sizes[4];
  const int size4 = kiln_sizes[5];
  const int size5 = kiln_sizes[6];
  const int size6 = kiln_sizes[7];
  const int size7 = kiln_sizes[8];
  const int size8 = kiln_sizes[9];
  const int size9 = kiln_sizes[10];
  const int size10 = kiln_sizes[11];
  const int size11 = kiln_sizes[12];
  const int size12 = kiln_sizes[13];
  const int size13 = kiln_sizes[14];
  const int size14 = kiln_sizes[15];
  const int size15 = kiln_sizes[16];
  const int size16 = kiln_sizes[17];
  const int size17 = kiln_sizes[18];
  const int size18 = kiln_sizes[19];
  const int size19 = kiln_sizes[20];
  const int size20 = kiln_sizes[21];
  const int size21 = kiln_sizes[22];
  const int size22 = kiln_sizes[23];

  const int worker = int(thread_position_in_threadgroup.x), member = worker % 1;
  const kiln_index place = kiln_index(threadgroup_position_in_grid.x) * 256 + worker / 1;
  const kiln_index own_row = metal::min(place, kiln_index(rows - 1));
  float total0[1] = { 0.0f };
  {
    const int i0 = int(own_row);
    const int i2 = i0 % size0;
    const int i3 = i0 / size0;
    const int i4 = i3 % size1;
    const int i5 = i3 / size1;
    const kiln_index i6 = kiln_index(i5);
    const kiln_index i7 = i6 * size2 + i4;
    const kiln_index i8 = i7 * size0 + i2;
    const kiln_index row = i8;
    const bool applies = i4 < size3;
    KILN_EACH(own, 2) if (applies && member + own * 1 < 2) {
      const int column = (member + own * 1) * 8;
      float v18[8]; kiln_fetch_packed(v18, in0 + (row * 16 + column));
      float v19[8]; KILN_EACH(e, 8) v19[e] = v18[e];
      float v20[8]; KILN_EACH(e, 8) v20[e] = v19[e] * v19[e];
      float x[8]; KILN_EACH(e, 8) x[e] = v20[e];
      KILN_EACH(e, 8) total0[0] = total0[0] + x[e];
    }
    for (int reach = 1; reach < 1; reach *= 2) {
      total0[0] = total0[0] + metal::simd_shuffle_xor(total0[0], ushort(reach));
    }
    total0[0] = metal::precise::divide(total0[0], 16.0f);
  }
  float total1[1] = { 0.0f };
  {
    const int i21 = int(own_row);
    const int i23 = i21 % size4;
    const int i24 = i21 / size4;
    const int i25 = i24 % size5;
    const int i26 = i24 / size5;
    const kiln_index i27 = kiln_index(i26);
    const int i30 = i25 - size6;
    const kiln_index i31 = i27 * size7 + i30;
    const kiln_index i32 = i31 * size4 + i23;
    const kiln_index row = i32;
    const bool applies = !(i25 < size8);
    KILN_EACH(own, 2) if (applies && member + own * 1 < 2) {
      const int column = (member + own * 1) * 8;
      float v39[8]; kiln_fetch_packed(v39, in1 + (row * 16 + column));
      float v40[8]; KILN_EACH(e, 8) v40[e] = v39[e];
      float x[8]; KILN_EACH(e, 8) x[e] = v40[e];
      KILN_EACH(e, 8) total1[0] = total1[0] + x[e];
    }
    for (int reach = 1; reach < 1; reach *= 2) {
      total1[0] = total1[0] + metal::simd_shuffle_xor(total1[0], ushort(reach));
    }
    total1[0] = metal::precise::divide(total1[0], 16.0f);
  }
  float total2[1] = { 0.0f };
  {
    const int i41 = int(own_row);
    const int i43 = i41 % size9;
    const int i44 = i41 / size9;
    const int i45 = i44 % size10;
    const int i46 = i44 / size10;
    const kiln_index i47 = kiln_index(i46);
    const int i50 = i45 - size11;
    const kiln_index i51 = i47 * size12 + i50;
    const kiln_index i52 = i51 * size9 + i43;
    const kiln_index row = i52;
    const bool applies = !(i45 < size13);
    KILN_EACH(own, 2) if (applies && member + own * 1 < 2) {
      const int column = (member + own * 1) * 8;
      float v59[8]; kiln_fetch_packed(v59, in1 + (row * 16 + column));
      float v60[8]; KILN_EACH(e, 8) v60[e] = v59[e];
      float v64[8]; KILN_EACH(e, 8) v64[e] = v60[e] - total1[0];
      float v65[8]; KILN_EACH(e, 8) v65[e] = v64[e] * v64[e];
      float x[8]; KILN_EACH(e, 8) x[e] = v65[e];
      KILN_EACH(e, 8) total2[0] = total2[0] + x[e];
    }
    for (int reach = 1; reach < 1; reach *= 2) {
      total2[0] = total2[0] + metal::simd_shuffle_xor(total2[0], ushort(reach));
    }
    total2[0] = metal::precise::divide(total2[0], 16.0f);
  }
  KILN_EACH(own, 2) if (place < rows && member + own * 1 < 2) {
    const int column = (member + own * 1) * 8;
    const int i66 = int(own_row);
    const int i69 = i66 % size14;
    const int i70 = i66 / size14;
    const int i71 = i70 % size15;
    const int i72 = i70 / size15;
    const kiln_index i73 = kiln_index(i72);
    const kiln_index i74 = i73 * size16 + i71;
    const kiln_index i75 = i74 * size14 + i69;
    const int i76 = i71 - size17;
    const kiln_index i77 = i73 * size18 + i76;
    const kiln_index i78 = i77 * size14 + i69;
    float v79[8];
    if (i71 < size19) {
      float v80[8]; kiln_fetch_packed(v80, in0 + (i75 * 16 + column));
      float v81[8]; KILN_EACH(e, 8) v81[e] = v80[e];
      float v82[1]; KILN_EACH(e, 1) v82[e] = total0[0] + 1e-05f;
      float v83[1]; KILN_EACH(e, 1) v83[e] = metal::precise::sqrt(v82[0]);
      float v84[1]; KILN_EACH(e, 1) v84[e] = metal::precise::divide(1.0f, v83[0]);
      float v85[8]; KILN_EACH(e, 8) v85[e] = v81[e] * v84[0];
      float v86[8]; kiln_fetch_packed(v86, in2 + (column));
      float v87[8]; KILN_EACH(e, 8) v87[e] = v86[e];
      float v88[8]; KILN_EACH(e, 8) v88[e] = v85[e] * v87[e];
      float v89[8]; KILN_EACH(e, 8) v89[e] = float(float16_t(v88[e]));
      KILN_EACH(e, 8) v79[e] = v89[e];
    }
    else {
      float v90[8]; kiln_fetch_packed(v90, in1 + (i78 * 16 + column));
      float v91[8]; KILN_EACH(e, 8) v91[e] = v90[e];
      float v92[8]; KILN_EACH(e, 8) v92[e] = v91[e] - total1[0];
      float v93[1]; KILN_EACH(e, 1) v93[e] = total2[0] + 1e-05f;
      float v94[1]; KILN_EACH(e, 1) v94[e] = metal::precise::sqrt(v93[0]);
      float v95[1]; KILN_EACH(e, 1) v95[e] = metal::precise::divide(1.0f, v94[0]);
      float v96[8]; KILN_EACH(e, 8) v96[e] = v92[e] * v95[0];
      float v97[8]; kiln_fetch_packed(v97, in2 + (column));
      float v98[8]; KILN_EACH(e, 8) v98[e] = v97[e];
      float v99[8]; KILN_EACH(e, 8) v99[e] = v96[e] * v98[e];
      float v100[8]; KILN_EACH(e, 8) v100[e] = v99[e] + v98[e];
      float v101[8]; KILN_EACH(e, 8) v101[e] = float(float16_t(v100[e]));
      KILN_EACH(e, 8) v79[e] = v101[e];
    }
    const float i102 = -v79[1];
    const float i103 = -v79[3];
    const float i104 = -v79[5];
    const float i105 = -v79[7];
    const kiln_index i106 = own_row * 16 + column;
    const int i107 = int(i106 % 2);
    const kiln_index i108 = i106 / 2;
    const int i109 = int(i108 % size20);
    const kiln_index i110 = i108 / size20;
    const kiln_index i112 = i110 / size21;
    const int i113 = int(i112 % size22);
    const kiln_index i117 = kiln_index(i113);
    const kiln_index i118 = i117 * size20 + i109;
    const kiln_index i119 = i118 * 2 + i107;
    float v120[8]; kiln_fetch_packed(v120, in3 + (i119));
    const float i121 = i102 * v120[0];
    const float i122 = v79[0] * v120[1];
    const float i123 = i103 * v120[2];
    const float i124 = v79[2] * v120[3];
    const float i125 = i104 * v120[4];
    const float i126 = v79[4] * v120[5];
    const float i127 = i105 * v120[6];
    const float i128 = v79[6] * v120[7];
    const float i129 = float(float16_t(v79[0] + i121));
    const float i130 = float(float16_t(v79[1] + i122));
    const float i131 = float(float16_t(v79[2] + i123));
    const float i132 = float(float16_t(v79[3] + i124));
    const float i133 = float(float16_t(v79[4] + i125));
    const float i134 = float(float16_t(v79[5] + i126));
    const float i135 = float(float16_t(v79[6] + i127));
    const float i136 = float(float16_t(v79[7] + i128));
    const float v68[8] = {i129, i130, i131, i132, i133, i134, i135, i136};
    kiln_put(out0 + (own_row * 16 + column), v68);

  }
