  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int positions = kiln_sizes[2];
  const int last0 = kiln_sizes[3];
  const int last1 = kiln_sizes[4];
  const int last2 = kiln_sizes[5];
  const int size0 = kiln_sizes[6];
  const int size1 = kiln_sizes[7];
  const int size2 = kiln_sizes[8];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / 1;
  const int column = int(item % 1) * 8;
  const int image = int(row / positions);
  const float margin = 0.0f;
  int at0[2];
  float weight0[2];
  {
    float v8[1]; KILN_EACH(e, 1) v8[e] = float(in0[row * 3 + 2 + e]);
    float unit[1]; KILN_EACH(e, 1) unit[e] = v8[0];
    const float last = float(last0), span = last + 2.0f * margin;
    float at = (unit[0] + 1.0f) * (0.5f * span) - margin;

    {
      const float place = metal::floor(at) + 0.0f;
      weight0[0] = 1.0f - (at - place);
      at0[0] = place >= 0.0f && place <= last ? int(place) : -1;
    }
    {
      const float place = metal::floor(at) + 1.0f;
      weight0[1] = at - metal::floor(at);
      at0[1] = place >= 0.0f && place <= last ? int(place) : -1;
    }
  }
  int at1[2];
  float weight1[2];
  {
    float v17[1]; KILN_EACH(e, 1) v17[e] = float(in0[row * 3 + 1 + e]);
    float unit[1]; KILN_EACH(e, 1) unit[e] = v17[0];
    const float last = float(last1), span = last + 2.0f * margin;
    float at = (unit[0] + 1.0f) * (0.5f * span) - margin;

    {
      const float place = metal::floor(at) + 0.0f;
      weight1[0] = 1.0f - (at - place);
      at1[0] = place >= 0.0f && place <= last ? int(place) : -1;
    }
    {
      const float place = metal::floor(at) + 1.0f;
      weight1[1] = at - metal::floor(at);
      at1[1] = place >= 0.0f && place <= last ? int(place) : -1;
    }
  }
  int at2[2];
  float weight2[2];
  {
    float v26[1]; KILN_EACH(e, 1) v26[e] = float(in0[row * 3 + 0 + e]);
    float unit[1]; KILN_EACH(e, 1) unit[e] = v26[0];
    const float last = float(last2), span = last + 2.0f * margin;
    float at = (unit[0] + 1.0f) * (0.5f * span) - margin;

    {
      const float place = metal::floor(at) + 0.0f;
      weight2[0] = 1.0f - (at - place);
      at2[0] = place >= 0.0f && place <= last ? int(place) : -1;
    }
    {
      const float place = metal::floor(at) + 1.0f;
      weight2[1] = at - metal::floor(at);
      at2[1] = place >= 0.0f && place <= last ? int(place) : -1;
    }
  }
  float y[8]; KILN_EACH(e, 8) y[e] = 0.0f;
  KILN_EACH(tap0, 2) KILN_EACH(tap1, 2) KILN_EACH(tap2, 2) {
    const float weight = weight0[tap0] * weight1[tap1] * weight2[tap2];
    if (at0[tap0] >= 0 && at1[tap1] >= 0 && at2[tap2] >= 0) {
      const int i27 = at0[tap0];
      const int i28 = at1[tap1];
      const int i29 = at2[tap2];
      const kiln_index i30 = kiln_index(image);
      const kiln_index i31 = i30 * size0 + i27;
      const kiln_index i32 = i31 * size1 + i28;
      const kiln_index i33 = i32 * size2 + i29;
      float v34[8]; kiln_fetch_packed(v34, in1 + (i33 * 8 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v34[e];
      KILN_EACH(e, 8) y[e] += weight * x[e];
    } else {
      KILN_EACH(e, 8) y[e] += weight * 0.0f;  // NaN, if the position is not finite
    }
  }
  float v43[8]; KILN_EACH(e, 8) v43[e] = float(float16_t(y[e]));
  float v44[8]; KILN_EACH(e, 8) v44[e] = float(float16_t(metal::fabs(v43[e])));
  kiln_put(out0 + (row * 8 + column), v44);

