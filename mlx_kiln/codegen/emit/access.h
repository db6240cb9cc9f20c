typedef {{ index }} kiln_index;

#define KILN_UNROLL _Pragma("clang loop unroll(full)")
#define KILN_EACH(i, count) KILN_UNROLL for (int i = 0; i < count; ++i)
#define KILN_WIDTH (N < 4 ? N : 4)

// Reads lanes that start at a multiple of their number in a buffer of their own.
template <int N, typename T>
inline void kiln_fetch(thread float (&lanes)[N], const device T* from) {
  KILN_EACH(part, N / KILN_WIDTH) {
    const metal::vec<T, KILN_WIDTH> some =
        reinterpret_cast<const device metal::vec<T, KILN_WIDTH>*>(from)[part];
    KILN_EACH(e, KILN_WIDTH) lanes[KILN_WIDTH * part + e] = float(some[e]);
  }
}

// The same, from an array that may be a view at any element.
template <int N, typename T>
inline void kiln_fetch_packed(thread float (&lanes)[N], const device T* from) {
  KILN_EACH(part, N / KILN_WIDTH) {
    const metal::packed_vec<T, KILN_WIDTH> some =
        reinterpret_cast<const device metal::packed_vec<T, KILN_WIDTH>*>(from)[part];
    KILN_EACH(e, KILN_WIDTH) lanes[KILN_WIDTH * part + e] = float(some[e]);
  }
}

template <int N, typename T>
inline void kiln_put(device T* to, const thread float (&lanes)[N]) {
  KILN_EACH(part, N / KILN_WIDTH) {
    metal::vec<T, KILN_WIDTH> some;
    KILN_EACH(e, KILN_WIDTH) some[e] = T(lanes[KILN_WIDTH * part + e]);
    reinterpret_cast<device metal::vec<T, KILN_WIDTH>*>(to)[part] = some;
  }
}
