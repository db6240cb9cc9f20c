// Copies between an MLX array and memory at a given address, transposing matrices on the way.
// The kernel that cuda_copies.py writes picks each block's job, and calls `copy`.

struct Job {
  char* array;
  unsigned address_low, address_high, size_low, size_high;
  int width, rows, columns, tile_shift;
};

typedef unsigned long long Index;

template <typename T, int LANES>
struct alignas(sizeof(T) * LANES) Vector {
  T lane[LANES];
};

template <typename T>
bool has_whole_vectors(const T* start, Index length) {
  return (reinterpret_cast<Index>(start) | length * sizeof(T)) % 16 == 0;
}

template <typename T>
void copy_run(const T* from, T* to, Index size, Index block) {
  constexpr int AREA = TILE_BYTES / sizeof(T);
#pragma unroll
  for (int turn = 0; turn < AREA / THREADS; ++turn) {
    const Index i = block * AREA + turn * THREADS + threadIdx.x;
    if (i < size) to[i] = from[i];
  }
}

// Moves a tile between the shared `tile` and `lines` lines of `length` in memory, `pitch` apart.
// A line holds up to 1 << `shift` elements, which lie `along` apart in `tile`.
template <bool LOADS, int LANES, typename T>
void move_tile(T* memory, Index pitch, int lines, int length, int shift, T* tile, int across, int along) {
#pragma unroll
  for (int turn = 0; turn < TILE_BYTES / sizeof(T) / THREADS / LANES; ++turn) {
    const int item = (turn * THREADS + threadIdx.x) * LANES;
    const int line = item >> shift, start = item - (line << shift);
    if (line >= lines || start >= length) continue;
    auto* place = reinterpret_cast<Vector<T, LANES>*>(memory + line * pitch + start);
    T* cell = tile + line * across + start * along;
    Vector<T, LANES> vector;
    if (LOADS) vector = *place;
#pragma unroll
    for (int k = 0; k < LANES; ++k) {
      if (LOADS) cell[k * along] = vector.lane[k];
      else vector.lane[k] = cell[k * along];
    }
    if (!LOADS) *place = vector;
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
void copy_as(char* source, char* target, const Job& job, unsigned block, void* shared) {
  T *from = reinterpret_cast<T*>(source), *to = reinterpret_cast<T*>(target);
  const Index size = Index(job.size_high) << 32 | job.size_low;
  if (job.rows == 1) {
    if (has_whole_vectors(from, size) && has_whole_vectors(to, size))
      copy_run(reinterpret_cast<uint4*>(from), reinterpret_cast<uint4*>(to), size * sizeof(T) / 16, block);
    else
      copy_run(from, to, size, block);
    return;
  }
  const int wide = 1 << job.tile_shift, high = TILE_BYTES / sizeof(T) >> job.tile_shift;
  const unsigned across = (job.columns - 1) / wide + 1, down = (job.rows - 1) / high + 1;
  const Index matrix = Index(block / across / down) * job.rows * job.columns;
  const int column = block % across * wide, row = block / across % down * high;
  const int rows = min(high, job.rows - row), columns = min(wide, job.columns - column);
  T* tile = static_cast<T*>(shared);
  from += matrix + Index(row) * job.columns + column;
  move_tile<true>(from, job.columns, rows, columns, job.tile_shift, tile, wide + 1, 1);
  __syncthreads();
  to += matrix + Index(column) * job.rows + row;
  move_tile<false>(to, job.rows, columns, rows, __ffs(high) - 1, tile, 1, wide + 1);
}

void copy(const Job& job, unsigned block, bool into_array) {
  __shared__ uint4 shared[TILE_BYTES * 3 / 2 / 16];  // a row has one more element, against bank conflicts
  char* memory = reinterpret_cast<char*>(Index(job.address_high) << 32 | job.address_low);
  char *from = into_array ? memory : job.array, *to = into_array ? job.array : memory;
  switch (job.width) {
    case 1: return copy_as<unsigned char>(from, to, job, block, shared);
    case 2: return copy_as<unsigned short>(from, to, job, block, shared);
    case 4: return copy_as<unsigned>(from, to, job, block, shared);
    default: return copy_as<Index>(from, to, job, block, shared);
  }
}
