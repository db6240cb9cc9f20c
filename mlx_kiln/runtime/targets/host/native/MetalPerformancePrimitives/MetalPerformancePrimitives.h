// Stands in for Metal 4's matmul2d, and is hostile. The threads' shares of a result are shuffled,
// some of their slots hold nothing, and all start as NaN. What has broken on a Mac is refused.
#pragma once
#pragma clang system_header

#include <metal_tensor>

namespace kiln_host {

template <typename T>
constexpr bool is_half = __is_same(T, threadgroup half) || __is_same(T, device half);
template <typename T>
constexpr bool is_bfloat = __is_same(T, threadgroup bfloat) || __is_same(T, device bfloat);
template <typename T>
constexpr bool is_float = __is_same(T, threadgroup float) || __is_same(T, device float);

constexpr bool is_safe_side(int side) { return side >= 16 && side <= 128 && side % 16 == 0; }

struct Place {
  int operator[](int axis) const { return axis ? row : column; }
  int column, row;
};

// One thread's share of a result. `Left` and `Right` are the operands that it was made for.
template <typename Left, typename Right, int ROWS, int COLUMNS, int THREADS>
struct Cooperative {
  static constexpr int HELD = ROWS * COLUMNS / THREADS, SLOTS = HELD + 3;
  Cooperative() {
    for (int slot = 0; slot < SLOTS; ++slot) values[slot] = NAN;
  }
  constexpr ushort get_capacity() const { return SLOTS; }
  bool is_valid_element(int slot) const { return rank(slot) < HELD; }
  float& operator[](int slot) { return values[slot]; }
  Place get_multidimensional_index(int slot) const {
    if (!is_valid_element(slot)) return {-(1 << 20), -(1 << 20)};
    // A prime above every side has no factor in common with their product, so this permutes.
    int element = (rank(slot) * THREADS + int(kiln_position.local) % THREADS) * 131 + 7;
    return {element % COLUMNS, element / COLUMNS % ROWS};
  }

 private:
  int rank(int slot) const { return (slot + int(kiln_position.local)) % SLOTS; }
  float values[SLOTS];
};

}  // namespace kiln_host

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode how = mode::multiply)
      : kiln_fields(ulong(m) | ulong(n) << 16 | ulong(k) << 32 | ulong(transpose_left) << 48 |
                    ulong(transpose_right) << 49 | ulong(relaxed_precision) << 50 |
                    ulong(how) << 51) {}
  // Metal takes the struct itself as a template's argument, which C++17 cannot.
  constexpr operator ulong() const { return kiln_fields; }
  ulong kiln_fields;
};

template <ulong DESCRIPTOR, typename Scope>
class matmul2d {
  static constexpr int M = ushort(DESCRIPTOR), N = ushort(DESCRIPTOR >> 16);
  static constexpr int K = ushort(DESCRIPTOR >> 32), THREADS = 32 * Scope::kiln_count;
  static constexpr bool LEFT_TRANSPOSED = DESCRIPTOR >> 48 & 1;
  static constexpr bool RIGHT_TRANSPOSED = DESCRIPTOR >> 49 & 1;
  static constexpr bool RELAXED = DESCRIPTOR >> 50 & 1, ACCUMULATES = DESCRIPTOR >> 51 & 1;
  static_assert(kiln_host::is_safe_side(M) && kiln_host::is_safe_side(N),
                "a tile's sides are multiples of 16, up to 128");
  static_assert(K >= 32 && K % 16 == 0, "a run of products is a multiple of 16, from 32");
  static_assert(!RELAXED, "host does not shorten factors");

  template <bool TRANSPOSED, typename Tensor>
  static float element(const Tensor& x, int row, int column) {
    int inner = TRANSPOSED ? row : column, outer = TRANSPOSED ? column : row;
    bool is_inside = inner < x.kiln_extents.kiln_inner && outer < x.kiln_extents.kiln_outer;
    return is_inside ? float(x.kiln_data[outer * x.kiln_extents.kiln_inner + inner]) : NAN;
  }

 public:
  template <typename Left, typename Right, typename Sum>
  kiln_host::Cooperative<Left, Right, M, N, THREADS> get_destination_cooperative_tensor() const {
    using A = typename Left::kiln_element;
    using B = typename Right::kiln_element;
    using namespace kiln_host;
    static_assert((is_half<A> && is_half<B>) || (is_bfloat<A> && is_bfloat<B>) ||
                      (is_float<A> && is_float<B>),
                  "the operands are both half, both bfloat or both float");
    static_assert(__is_same(Sum, float), "host sums in float");
    return {};
  }

  template <typename Left, typename Right, typename Sum>
  void get_left_input_cooperative_tensor() const
      __attribute__((unavailable("macOS 27 refuses cooperative inputs")));
  template <typename Left, typename Right, typename Sum>
  void get_right_input_cooperative_tensor() const
      __attribute__((unavailable("macOS 27 refuses cooperative inputs")));

  // The operands are references, as they must have names.
  template <typename Left, typename Right, typename MadeForLeft, typename MadeForRight>
  void run(Left& left, Right& right,
           kiln_host::Cooperative<MadeForLeft, MadeForRight, M, N, THREADS>& sums,
           KILN_HOST_SITE) const {
    static_assert(__is_same(Left, MadeForLeft) && __is_same(Right, MadeForRight),
                  "the destination was made for other operands, or another order of them");
    ulong operands = reinterpret_cast<ulong>(left.kiln_data) + 3 * reinterpret_cast<ulong>(right.kiln_data);
    kiln_host::kiln_tensor_op(site, operands, THREADS);
    for (int slot = 0; slot < sums.get_capacity(); ++slot) {
      if (!sums.is_valid_element(slot)) {
        sums[slot] = NAN;
        continue;
      }
      const kiln_host::Place at = sums.get_multidimensional_index(slot);
      float sum = ACCUMULATES ? sums[slot] : 0.0f;
#pragma nounroll
      for (int k = 0; k < K; ++k)
        sum += element<LEFT_TRANSPOSED>(left, at.row, k) * element<RIGHT_TRANSPOSED>(right, k, at.column);
      sums[slot] = sum;
    }
  }
};

}  // namespace mpp::tensor_ops
