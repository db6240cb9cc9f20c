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
  float v27[1]; KILN_EACH(e, 1) v27[e] = total0[0] + 1e-05f;
  float v28[1]; KILN_EACH(e, 1) v28[e] = metal::precise::sqrt(v27[0]);
  float v29[1]; KILN_EACH(e, 1) v29[e] = metal::precise::divide(1.0f, v28[0]);
  float total1[1]; KILN_EACH(e, 1) total1[e] = v29[0];
  float total2[1] = { 0.0f };
  {
    const int i30 = int(own_row);
    const int i32 = i30 % size4;
    const int i33 = i30 / size4;
    const int i34 = i33 % size5;
    const int i35 = i33 / size5;
    const kiln_index i36 = kiln_index(i35);
    const int i39 = i34 - size6;
    const kiln_index i40 = i36 * size7 + i39;
    const kiln_index i41 = i40 * size4 + i32;
    const kiln_index row = i41;
    const bool applies = !(i34 < size8);
    KILN_EACH(own, 2) if (applies && member + own * 1 < 2) {
      const int column = (member + own * 1) * 8;
      float v48[8]; kiln_fetch_packed(v48, in1 + (row * 16 + column));
      float v49[8]; KILN_EACH(e, 8) v49[e] = v48[e];
      float x[8]; KILN_EACH(e, 8) x[e] = v49[e];
      KILN_EACH(e, 8) total2[0] = total2[0] + x[e];
    }
    for (int reach = 1; reach < 1; reach *= 2) {
      total2[0] = total2[0] + metal::simd_shuffle_xor(total2[0], ushort(reach));
    }
    total2[0] = metal::precise::divide(total2[0], 16.0f);
  }

  float total3[1] = { 0.0f };
  {
    const int i50 = int(own_row);
    const int i52 = i50 % size9;
    const int i53 = i50 / size9;
    const int i54 = i53 % size10;
    const int i55 = i53 / size10;
    const kiln_index i56 = kiln_index(i55);
    const int i59 = i54 - size11;
    const kiln_index i60 = i56 * size12 + i59;
    const kiln_index i61 = i60 * size9 + i52;
    const kiln_index row = i61;
    const bool applies = !(i54 < size13);
    KILN_EACH(own, 2) if (applies && member + own * 1 < 2) {
      const int column = (member + own * 1) * 8;
      float v68[8]; kiln_fetch_packed(v68, in1 + (row * 16 + column));
      float v69[8]; KILN_EACH(e, 8) v69[e] = v68[e];
      float v73[8]; KILN_EACH(e, 8) v73[e] = v69[e] - total2[0];
      float v74[8]; KILN_EACH(e, 8) v74[e] = v73[e] * v73[e];
      float x[8]; KILN_EACH(e, 8) x[e] = v74[e];
      KILN_EACH(e, 8) total3[0] = total3[0] + x[e];
    }
    for (int reach = 1; reach < 1; reach *= 2) {
      total3[0] = total3[0] + metal::simd_shuffle_xor(total3[0], ushort(reach));
    }
    total3[0] = metal::precise::divide(total3[0], 16.0f);
  }
  float v81[1]; KILN_EACH(e, 1) v81[e] = total3[0] + 1e-05f;
  float v82[1]; KILN_EACH(e, 1) v82[e] = metal::precise::sqrt(v81[0]);
  float v83[1]; KILN_EACH(e, 1) v83[e] = metal::precise::divide(1.0f, v82[0]);
  float total4[1]; KILN_EACH(e, 1) total4[e] = v83[0];
  KILN_EACH(own, 2) if (place < rows && member + own * 1 < 2) {
    const int column = (member + own * 1) * 8;
    const int i84 = int(own_row);
    const int i87 = i84 % size14;
    const int i88 = i84 / size14;
    const int i89 = i88 % size15;
    const int i90 = i88 / size15;
    const kiln_index i91 = kiln_index(i90);
    const kiln_index i92 = i91 * size16 + i89;
    const kiln_index i93 = i92 * size14 + i87;
    const int i94 = i89 - size17;
    const kiln_index i95 = i91 * size18 + i94;
    const kiln_index i96 = i95 * size14 + i87;
    float v97[8];
    if (i89 < size19) {
      float v98[8]; kiln_fetch_packed(v98, in0 + (i93 * 16 + column));
      float v99[8]; KILN_EACH(e, 8) v99[e] = v98[e];
      float v100[8]; KILN_EACH(e, 8) v100[e] = v99[e] * total1[0];
      float v101[8]; kiln_fetch_packed(v101, in2 + (column));
      float v102[8]; KILN_EACH(e, 8) v102[e] = v101[e];
      float v103[8]; KILN_EACH(e, 8) v103[e] = v100[e] * v102[e];
      float v104[8]; KILN_EACH(e, 8) v104[e] = float(float16_t(v103[e]));
      KILN_EACH(e, 8) v97[e] = v104[e];
    }
    else {
      float v105[8]; kiln_fetch_packed(v105, in1 + (i96 * 16 + column));
      float v106[8]; KILN_EACH(e, 8) v106[e] = v105[e];
      float v107[8]; KILN_EACH(e, 8) v107[e] = v106[e] - total2[0];
      float v108[8]; KILN_EACH(e, 8) v108[e] = v107[e] * total4[0];
      float v109[8]; kiln_fetch_packed(v109, in2 + (column));
      float v110[8]; KILN_EACH(e, 8) v110[e] = v109[e];
      float v111[8]; KILN_EACH(e, 8) v111[e] = v108[e] * v110[e];
      float v112[8]; KILN_EACH(e, 8) v112[e] = v111[e] + v110[e];
      float v113[8]; KILN_EACH(e, 8) v113[e] = float(float16_t(v112[e]));
      KILN_EACH(e, 8) v97[e] = v113[e];
    }
    const float i114 = -v97[1];
    const float i115 = -v97[3];
    const float i116 = -v97[5];
    const float i117 = -v97[7];
    const kiln_index i118 = own_row * 16 + column;
    const int i119 = int(i118 % 2);
    const kiln_index i120 = i118 / 2;
    const int i121 = int(i120 % size20);
    const kiln_index i122 = i120 / size20;
    const kiln_index i124 = i122 / size21;
    const int i125 = int(i124 % size22);
    const kiln_index i129 = kiln_index(i125);
    const kiln_index i130 = i129 * size20 + i121;
    const kiln_index i131 = i130 * 2 + i119;
    float v132[8]; kiln_fetch_packed(v132, in3 + (i131));
    const float i133 = i114 * v132[0];
    const float i134 = v97[0] * v132[1];
    const float i135 = i115 * v132[2];
    const float i136 = v97[2] * v132[3];
    const float i137 = i116 * v132[4];
    const float i138 = v97[4] * v132[5];
    const float i139 = i117 * v132[6];
    const float i140 = v97[6] * v132[7];
    const float i141 = float(float16_t(v97[0] + i133));
    const float i142 = float(float16_t(v97[1] + i134));
    const float i143 = float(float16_t(v97[2] + i135));
    const float i144 = float(float16_t(v97[3] + i136));
    const float i145 = float(float16_t(v97[4] + i137));
    const float i146 = float(float16_t(v97[5] + i138));
    const float i147 = float(float16_t(v97[6] + i139));
    const float i148 = float(float16_t(v97[7] + i140));
    const float v86[8] = {i141, i142, i143, i144, i145, i146, i147, i148};
    kiln_put(out0 + (own_row * 16 + column), v86);

  }
