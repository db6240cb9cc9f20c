// Copies between an MLX array and memory at a given address, transposing matrices on the way.
// The kernel that cuda_copies.py writes picks each block's job, and calls `copy`.

typedef unsigned long long Index;

Index joined(unsigned low, unsigned high) { return Index(high) << 32 | low; }

template <typename T, int LANES>
struct alignas(sizeof(T) * LANES) Vector {
  T lane[LANES];
};

template <typename T>
void store(Vector<T, 1>* place, const Vector<T, 1>& vector) { *place = vector; }

// A plain assignment is split into four.
template <typename T>
void store(Vector<T, 16 / sizeof(T)>* place, const Vector<T, 16 / sizeof(T)>& vector) {
  __stwb(reinterpret_cast<uint4*>(place), reinterpret_cast<const uint4&>(vector));
}

template <typename T>
bool has_whole_vectors(const T* start, Index length) {
  return (reinterpret_cast<Index>(start) | length * sizeof(T)) % 16 == 0;
}

// All of a thread's loads come before its stores, so that they are in flight together.
constexpr int TURNS = 4;

template <typename T>
void copy_run(const char* source, char* target, int bytes) {
  const T* from = reinterpret_cast<const T*>(source);
  T* to = reinterpret_cast<T*>(target);
  const int size = bytes / sizeof(T);
#pragma unroll 1
  for (int first = threadIdx.x; first < size; first += TURNS * THREADS) {
    T values[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) values[turn] = from[min(first + turn * THREADS, size - 1)];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (first + turn * THREADS < size) to[first + turn * THREADS] = values[turn];
  }
}

// Moves a tile between the shared `tile` and `lines` lines of `length` in memory, `pitch` apart.
// A line holds up to 1 << `shift` elements, which lie `along` apart in `tile`.
template <bool LOADS, int LANES, typename T>
void move_tile(T* memory, Index pitch, int lines, int length, int shift, T* tile, int across, int along) {
#pragma unroll 1
  for (int first = threadIdx.x; first < TILE_BYTES / sizeof(T) / LANES; first += TURNS * THREADS) {
    Vector<T, LANES> vectors[TURNS];
#pragma unroll
    for (int step = 0; step < 2 * TURNS; ++step) {
      const int item = (first + step % TURNS * THREADS) * LANES;
      const int line = item >> shift, start = item - (line << shift);
      if (line >= lines || start >= length) continue;
      Vector<T, LANES>& vector = vectors[step % TURNS];
      if (LOADS == (step < TURNS)) {
        auto* place = reinterpret_cast<Vector<T, LANES>*>(memory + line * pitch + start);
        if (LOADS) vector = *place;
        else store(place, vector);
        continue;
      }
      T* cell = tile + line * across + start * along;
#pragma unroll
      for (int k = 0; k < LANES; ++k) {
        if (LOADS) cell[k * along] = vector.lane[k];
        else vector.lane[k] = cell[k * along];
      }
    }
  }
}

template <bool LOADS, typename T>
void move_tile(T* memory, Index pitch, int lines, int length, int shift, T* tile, int across, int along) {
  constexpr int LANES = 16 / sizeof(T);
  if (has_whole_vectors(memory, pitch) && 1 << shift >= LANES)
    move_tile<LOADS, LANES>(memory, pitch, lines, length, shift, tile, across, along);
  else
    move_tile<LOADS, 1>(memory, pitch, lines, length, shift, tile, across, along);
}

template <typename T>
void transpose(char* source, char* target, const Job& job, unsigned block, void* shared) {
  T *from = reinterpret_cast<T*>(source), *to = reinterpret_cast<T*>(target);
  const int wide = 1 << job.shift, high = TILE_BYTES / sizeof(T) >> job.shift;
  const unsigned across = (job.columns - 1) / wide + 1, down = (job.rows - 1) / high + 1;
  const Index matrix = Index(block / across / down) * job.rows * job.columns;
  const int column = block % across * wide, row = block / across % down * high;
  const int rows = min(high, job.rows - row), columns = min(wide, job.columns - column);
  T* tile = static_cast<T*>(shared);
  from += matrix + Index(row) * job.columns + column;
  move_tile<true>(from, job.columns, rows, columns, job.shift, tile, wide + 1, 1);
  __syncthreads();
  to += matrix + Index(column) * job.rows + row;
  move_tile<false>(to, job.rows, columns, rows, __ffs(high) - 1, tile, 1, wide + 1);
}

void copy(const Job& job, bool into_array) {
  __shared__ uint4 shared[TILE_BYTES * 3 / 2 / 16];  // a row has one more element, against bank conflicts
  char* memory = reinterpret_cast<char*>(joined(job.address_low, job.address_high));
  char *from = into_array ? memory : job.array, *to = into_array ? job.array : memory;
  __builtin_assume(__isGlobal(from) && __isGlobal(to));
  const unsigned block = blockIdx.x - job.first;
  if (job.rows > 1) {
    if (job.width == 2) transpose<unsigned short>(from, to, job, block, shared);
    else transpose<unsigned>(from, to, job, block, shared);
    return;
  }
  const Index start = Index(block) * TILE_BYTES, rest = joined(job.bytes_low, job.bytes_high) - start;
  const int bytes = rest < TILE_BYTES ? rest : TILE_BYTES;
  if (has_whole_vectors(from, bytes) && has_whole_vectors(to, bytes))
    copy_run<uint4>(from + start, to + start, bytes);
  else
    copy_run<char>(from + start, to + start, bytes);
}
