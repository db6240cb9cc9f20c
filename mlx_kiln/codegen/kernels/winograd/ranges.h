
#define KILN_USUAL_RANGE {{ (2 ** ranges.usual) | literal }}

inline void kiln_widen(thread float& peak, float value) { peak = metal::fmax(peak, metal::fabs(value)); }

// A power of two above `peak`, kept where it and its inverse are normal numbers.
inline float kiln_range(float peak) {
  const int least = (as_type<int>(peak) >> 23) + 1, usual = 127 + {{ ranges.usual }};
  if (peak == 0.0f || (least <= usual && least > usual - {{ ranges.span }})) return KILN_USUAL_RANGE;
  const int rounded = (least + {{ ranges.grain - 1 }}) / {{ ranges.grain }} * {{ ranges.grain }};
  return as_type<float>(metal::clamp(rounded, 16, 253) << 23);
}

// Of a power of two. It is exact, and takes no division.
inline float kiln_inverse(float range) { return as_type<float>(0x7f000000 - as_type<int>(range)); }
