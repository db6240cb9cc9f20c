typedef {{ index }} kiln_index;

#define KILN_UNROLL _Pragma("clang loop unroll(full)")
#define KILN_EACH(i, count) KILN_UNROLL for (int i = 0; i < count; ++i)

// Reads lanes that start at a multiple of their number in a buffer of their own.
template <int N, typename T>
inline void kiln_fetch(thread float (&lanes)[N], const device T* from) {
  KILN_EACH(part, N / 4) {
    const metal::vec<T, 4> four = reinterpret_cast<const device metal::vec<T, 4>*>(from)[part];
    KILN_EACH(e, 4) lanes[4 * part + e] = float(four[e]);
  }
}

// The same, from an array that may be a view at any element.
template <int N, typename T>
inline void kiln_fetch_packed(thread float (&lanes)[N], const device T* from) {
  KILN_EACH(part, N / 4) {
    const metal::packed_vec<T, 4> four =
        reinterpret_cast<const device metal::packed_vec<T, 4>*>(from)[part];
    KILN_EACH(e, 4) lanes[4 * part + e] = float(four[e]);
  }
}

template <int N, typename T>
inline void kiln_put(device T* to, const thread float (&lanes)[N]) {
  KILN_EACH(part, N / 4) {
    metal::vec<T, 4> four;
    KILN_EACH(e, 4) four[e] = T(lanes[4 * part + e]);
    reinterpret_cast<device metal::vec<T, 4>*>(to)[part] = four;
  }
}
