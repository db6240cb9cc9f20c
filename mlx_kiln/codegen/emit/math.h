
// Unlike fmax and fmin, these pass a NaN on.
inline float kiln_maximum(float a, float b) { return a > b || metal::isnan(a) ? a : b; }
inline float kiln_minimum(float a, float b) { return a < b || metal::isnan(a) ? a : b; }

// The exponent is never positive, which keeps the fast functions within their accurate range.
inline float kiln_sigmoid(float x) {
  const float decay = metal::fast::exp(-metal::fabs(x));
  return metal::fast::divide(x < 0.0f ? decay : 1.0f, 1.0f + decay);
}

inline float kiln_softplus(float x) {
  const float decay = metal::precise::exp(-metal::fabs(x));
  const float sum = 1.0f + decay;
  // The quotient restores what rounding the sum took from a small decay.
  const float log_sum = sum == 1.0f
      ? decay
      : metal::precise::log(sum) * metal::precise::divide(decay, sum - 1.0f);
  return kiln_maximum(x, 0.0f) + log_sum;
}

inline float kiln_expm1(float x) {
  // Near zero the subtraction would cancel, so Taylor's series takes over.
  const float series = 1.0f + x * (0.5f + x * (0.166666667f + x * (0.041666667f
      + x * (0.008333333f + x * (0.001388889f + x * 0.000198413f)))));
  return metal::fabs(x) < 0.35f ? x * series : metal::precise::exp(x) - 1.0f;
}

// The normal distribution's mass beyond |x|, to 1e-7. The polynomial is a minimax fit of its logarithm.
inline float kiln_normal_tail(float x) {
  const float t = metal::fabs(x);
  return metal::fast::exp(-0.693147181f + t * (-0.797887217f + t * (-0.318278198f
      + t * (-0.0364605746f + t * (0.0050130771f + t * (-1.91452645e-4f
      + t * (-8.6890366e-5f + t * (1.80735176e-5f + t * -1.17390696e-6f))))))));
}

inline float kiln_erf(float x) {
  const float square = x * x;
  // Near zero the tail's absolute error would swamp the result, so Taylor's series takes over.
  const float series = 1.128379167f + square * (-0.376126389f + square * (0.112837917f
      + square * (-0.026866171f + square * (0.005223978f + square * -0.000854833f))));
  const float tails = 2.0f * kiln_normal_tail(x * 1.414213562f);
  return square < 0.25f ? x * series : metal::copysign(1.0f - tails, x);
}

inline float kiln_gelu(float x) {
  const float tail = kiln_normal_tail(x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

inline float kiln_gelu_tanh(float x) {
  return x * kiln_sigmoid(1.595769122f * (x + 0.044715f * x * x * x));
}
