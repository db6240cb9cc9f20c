
// The swizzled layout needs 1024-byte alignment.
inline uint kiln_shared_address(const void* pointer) { return uint(__cvta_generic_to_shared(pointer)); }
inline float* kiln_shared_memory() {
  extern __shared__ float4 everything[];
  return reinterpret_cast<float*>(everything + (-kiln_shared_address(everything) & 1023) / 16);
}

// Copies 16 bytes, or writes zeros if none were `found`. The instruction wants an address anyway.
// Given a size in place of the predicate, it would take six more instructions.
inline void kiln_copy(uint to, const void* source, bool found) {
  asm volatile("{ .reg .pred skips; setp.eq.b32 skips, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skips; }"
               :: "r"(to), "l"(source), "r"(int(found)));
}

// The same from a view that starts off a 16-byte boundary. That is rare, so the code is kept small.
template <typename T>
inline void kiln_copy_packed(uint to, const T* source, bool found) {
  _Pragma("clang loop unroll_count(1)") for (int e = 0; e < 8; ++e) {
    asm volatile("st.shared.b16 [%0], %1;" :: "r"(to + 2 * e), "h"(found ? source[e].bits : ushort(0)));
  }
}

// Stages values that were computed. The fence in `kiln_await_copies` shows them to the multiplies.
template <typename T>
inline void kiln_stage(uint to, const float (&x)[8]) {
  asm volatile("st.shared.v4.b32 [%0], { %1, %2, %3, %4 };"
               :: "r"(to), "r"(T::pair(x[0], x[1])), "r"(T::pair(x[2], x[3])),
                  "r"(T::pair(x[4], x[5])), "r"(T::pair(x[6], x[7])));
}

inline void kiln_commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
inline void kiln_await_copies() {
  asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(PENDING) : "memory");
}
