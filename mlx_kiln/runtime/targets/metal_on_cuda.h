// As much of Metal as the generated kernels use, for NVRTC. It includes no header.

#define device
#define thread
#define threadgroup
#define thread_position_in_threadgroup threadIdx
#define threadgroup_position_in_grid blockIdx
#define thread_position_in_grid make_uint3(blockIdx.x * blockDim.x + threadIdx.x, 0, 0)
#define threadgroup_barrier(flags) __syncthreads()
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

struct float16_t {
  ushort bits;
  float16_t() = default;
  explicit float16_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static uint pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return float16_t(low).bits | uint(float16_t(high).bits) << 16;
#endif
  }
};

struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  explicit operator float() const { return __uint_as_float(uint(bits) << 16); }
#if __CUDA_ARCH__ >= 800
  explicit bfloat16_t(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  static uint pair(float low, float high) {
    uint both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
#else
  explicit bfloat16_t(float x) {
    const uint wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties go to even
  }
  static uint pair(float low, float high) {
    return bfloat16_t(low).bits | uint(bfloat16_t(high).bits) << 16;
  }
#endif
};

template <typename To, typename From>
inline To as_type(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

namespace metal {

template <typename T, int N>
struct packed_vec {
  T lanes[N];
  T& operator[](int lane) { return lanes[lane]; }
  T operator[](int lane) const { return lanes[lane]; }
};
template <typename T, int N>
struct alignas(N * sizeof(T)) vec : packed_vec<T, N> {};

inline float fabs(float x) { return fabsf(x); }
inline float floor(float x) { return floorf(x); }
inline float ceil(float x) { return ceilf(x); }
inline float rint(float x) { return rintf(x); }
inline float fmax(float a, float b) { return fmaxf(a, b); }
inline float fmin(float a, float b) { return fminf(a, b); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float copysign(float a, float b) { return copysignf(a, b); }
inline bool isnan(float x) { return x != x; }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T abs(T x) { return x < 0 ? -x : x; }
template <typename T> T clamp(T x, T low, T high) { return min(max(x, low), high); }

namespace precise {
inline float divide(float a, float b) { return a / b; }
inline float pow(float a, float b) { return powf(a, b); }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return __frsqrt_rn(x); }
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
inline float tanh(float x) { return tanhf(x); }
}  // namespace precise

// Like Metal's, these flush denormals.
namespace fast {
inline float exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
  return x;
}
inline float divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}
}  // namespace fast

template <typename T> T simd_shuffle(T value, ushort lane) { return __shfl_sync(~0u, value, lane); }
template <typename T> T simd_shuffle_xor(T value, ushort mask) { return __shfl_xor_sync(~0u, value, mask); }

// Lane L holds two neighbouring elements of row L / 4. Shuffles keep the products in full float32.
template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  T pair[2];
};
typedef simdgroup_matrix<float, 8, 8> float8x8;

template <typename T, int ROWS, int COLUMNS>
float8x8 make_filled_simdgroup_matrix(T value) { return {{value, value}}; }

inline int own_offset(int element, int stride, bool transpose) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + element;
  return transpose ? column * stride + row : row * stride + column;
}

#define ulong2(x, y) make_int2(x, y)
inline void simdgroup_load(float8x8& matrix, const float* from, int stride, int2 origin = {},
                           bool transpose = false) {
  from += origin.y * stride + origin.x;
  for (int e = 0; e < 2; ++e) matrix.pair[e] = from[own_offset(e, stride, transpose)];
}

inline void simdgroup_store(float8x8 matrix, float* to, int stride) {
  for (int e = 0; e < 2; ++e) to[own_offset(e, stride, false)] = matrix.pair[e];
}

inline void simdgroup_multiply_accumulate(float8x8& result, float8x8 a, float8x8 b, float8x8 sum) {
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float left = simd_shuffle(a.pair[k % 2], threadIdx.x % 32 / 4 * 4 + k / 2);
    for (int e = 0; e < 2; ++e) sum.pair[e] += left * simd_shuffle(b.pair[e], 4 * k + threadIdx.x % 4);
  }
  result = sum;
}

}  // namespace metal

// Reads eight halves, at once if they are aligned. Behind a branch, each such load would wait for the last.
inline uint4 kiln_fetch_anywhere(const void* from) {
  uint4 x;
  asm("{ .reg .pred p; .reg .b16 a, b; setp.eq.b32 p, %5, 0; @p ld.global.nc.v4.b32 { %0, %1, %2, %3 }, [%4];"
      "@!p ld.global.nc.b16 a, [%4]; @!p ld.global.nc.b16 b, [%4 + 2]; @!p mov.b32 %0, { a, b };"
      "@!p ld.global.nc.b16 a, [%4 + 4]; @!p ld.global.nc.b16 b, [%4 + 6]; @!p mov.b32 %1, { a, b };"
      "@!p ld.global.nc.b16 a, [%4 + 8]; @!p ld.global.nc.b16 b, [%4 + 10]; @!p mov.b32 %2, { a, b };"
      "@!p ld.global.nc.b16 a, [%4 + 12]; @!p ld.global.nc.b16 b, [%4 + 14]; @!p mov.b32 %3, { a, b }; }"
      : "=&r"(x.x), "=&r"(x.y), "=&r"(x.z), "=&r"(x.w) : "l"(from), "r"(uint(reinterpret_cast<ulong>(from) % 16)));
  return x;
}

// A vector of halves moves in one instruction. These are closer matches than the kernels' own functions.
#define KILN_HALF_ACCESS(T)                                                                      \
  inline void kiln_fetch(float (&lanes)[8], const T* from) {                                     \
    const auto eight = as_type<metal::packed_vec<T, 8>>(*reinterpret_cast<const uint4*>(from));  \
    _Pragma("unroll") for (int e = 0; e < 8; ++e) lanes[e] = float(eight[e]);                    \
  }                                                                                              \
  inline void kiln_put(T* to, const float (&lanes)[8]) {                                         \
    *reinterpret_cast<uint4*>(to) = {T::pair(lanes[0], lanes[1]), T::pair(lanes[2], lanes[3]),   \
                                     T::pair(lanes[4], lanes[5]), T::pair(lanes[6], lanes[7])};  \
  }                                                                                              \
  inline void kiln_put(T* to, const float (&lanes)[4]) {                                         \
    *reinterpret_cast<uint2*>(to) = {T::pair(lanes[0], lanes[1]), T::pair(lanes[2], lanes[3])};  \
  }                                                                                              \
  inline void kiln_put(T* to, const float (&lanes)[2]) {                                         \
    *reinterpret_cast<uint*>(to) = T::pair(lanes[0], lanes[1]);                                  \
  }                                                                                              \
  inline void kiln_fetch_packed(float (&lanes)[8], const T* from) {                              \
    const auto eight = as_type<metal::packed_vec<T, 8>>(kiln_fetch_anywhere(from));              \
    _Pragma("unroll") for (int e = 0; e < 8; ++e) lanes[e] = float(eight[e]);                    \
  }
KILN_HALF_ACCESS(float16_t)
KILN_HALF_ACCESS(bfloat16_t)

