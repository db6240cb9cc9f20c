
struct KilnMoments {
  kiln_index count;
  float mean;
  float squares;
};

inline KilnMoments kiln_moments(kiln_index count, float mean, float squares) {
  KilnMoments moments;
  moments.count = count;
  moments.mean = mean;
  moments.squares = squares;
  return moments;
}

inline KilnMoments kiln_merged(KilnMoments a, KilnMoments b) {
  const kiln_index count = a.count + b.count;
  const float share = count == 0 ? 0.0f : metal::precise::divide(float(b.count), float(count));
  const float gap = b.mean - a.mean;
  const float move = share * gap;
  const float squares = metal::fma(gap * float(a.count), move, a.squares + b.squares);
  return kiln_moments(count, a.mean + move, squares);
}

// How many of a group's vectors lie in a run of chunks.
inline kiln_index kiln_vectors_in(kiln_index first, kiln_index chunks, kiln_index vectors) {
  return metal::min((first + chunks) * {{ chunk }}, vectors) - metal::min(first * {{ chunk }}, vectors);
}

// 1 / sqrt(variance + eps + eps_rest), as if taken in twice the precision and then rounded.
// It is one step of Newton's method, in whose residual every rounding error is recovered.
inline float kiln_inverse_root(float variance, float eps, float eps_rest) {
  const float root = metal::precise::rsqrt(variance + eps);
  const float square = root * root;
  const float a = variance * square;
  const float b = eps * square;
  const float sum = a + b;
  const float lost = (metal::fmin(a, b) - (sum - metal::fmax(a, b)))
      + metal::fma(variance, square, -a) + metal::fma(eps, square, -b)
      + metal::fma(root, root, -square) * (variance + eps) + eps_rest * square;
  const float residual = (1.0f - sum) - lost;
  return metal::fma(root, residual * metal::fma(0.375f, residual, 0.5f), root);
}
