// Runs a grid on one core, with a fibre for each thread of a threadgroup, and checks every access.
// It is linked into each kernel. The structs and Problem are mirrored in abi.py.
#include "runtime.h"

#include "fibre.h"

namespace kiln_host {

struct Region {
  char* data;
  char* written;  // a flag for each byte; null where the region is read-only
  u64 size;
  u64 start;  // in its buffer, which a Mac aligns for every type
  u64 per_group;
};

struct Grid {
  u32 threads, group_size;
  u32 start, end;  // the threadgroups to run now, counted in running order
  u32 reversed;
};

struct Dispatch {
  const Region* regions;
  char* stacks;
  u32 region_count, stack_bytes, cooperative;
  Grid grid;
};

enum Problem : u32 {
  NONE,
  READ_OUT_OF_BOUNDS,
  WRITE_OUT_OF_BOUNDS,
  READ_UNWRITTEN,
  WRITE_READ_ONLY,
  MISALIGNED,
  WILD_POINTER,
  BAD_INDEX,
  LOCAL_OUT_OF_BOUNDS,
  SIGNED_OVERFLOW,
  BAD_DIVISION,
  BAD_SHIFT,
  NEGATIVE_REMAINDER,
  BAD_LANE,
  DIVERGENT_BARRIER,
  DIVERGENT_SIMD,
  DIVERGENT_MATRIX,
  PARTIAL_GROUP,
  DIVERGENT_TENSOR,
  BAD_SCOPE,
};

struct Fault {
  Problem problem;
  u32 group, thread, line, region;
  long offset;
};

extern "C" {
Position kiln_position;
u64 kiln_matrix_marks;
bool kiln_leads;
}

namespace {

constexpr u32 MAX_THREADS = 256;
constexpr int REGION_BITS = 64 - REGION_SHIFT;

enum Wait : u32 { EXIT, THREADGROUP, SIMDGROUP };

struct Stop {
  Wait wait;
  Site site;
  u64 matrix_marks;
};

Dispatch dispatch;
Region regions[1ul << REGION_BITS];  // every address has one, and most are empty
Fault fault;
Context caller, scheduler, fibres[MAX_THREADS];
Stop stops[LANES];
u64 group_marks[MAX_THREADS];  // for each thread, its tensor ops since the last barrier
u32 last_thread;  // of the simdgroup that is running
u32 exchanges[2][LANES], round;  // a lane may start one exchange while others still read the last

[[noreturn, gnu::cold]]
void finish(Problem problem, u32 line = 0, u32 region = 0, long offset = 0) {
  fault = {problem, kiln_position.group, kiln_position.local, line, region, offset};
  Context abandoned;
  kiln_switch(&abandoned, caller);
  __builtin_unreachable();
}

// Memory

constexpr long ALL_WRITTEN[] = {-1, -1, -1, -1};
constexpr u64 PREFETCH_BYTES = 128;

u64 region_of(Address address) { return (address + (1ul << (REGION_SHIFT - 1))) >> REGION_SHIFT; }
long offset_of(Address address) { return long(address << REGION_BITS) >> REGION_BITS; }

[[noreturn, gnu::cold, gnu::noinline]] void bad_access(Address address, Problem problem) {
  if (region_of(address) >= dispatch.region_count) finish(WILD_POINTER);
  finish(problem, 0, region_of(address), offset_of(address));
}

// The region of an access, once it is known to hold all of it.
[[gnu::always_inline]]
const Region& holder(Address address, long bytes, u64 alignment, Problem beyond) {
  const Region& region = regions[region_of(address)];
  long offset = offset_of(address);
  if (offset < 0 || offset > long(region.size) - bytes) bad_access(address, beyond);
  if ((offset + region.start) & (alignment - 1)) bad_access(address, MISALIGNED);
  return region;
}

template <int BYTES>
[[gnu::always_inline]] const char* readable(Address address, u64 alignment) {
  const Region& region = holder(address, BYTES, alignment, READ_OUT_OF_BOUNDS);
  if (region.written && __builtin_memcmp(region.written + offset_of(address), ALL_WRITTEN, BYTES))
    bad_access(address, READ_UNWRITTEN);
  return region.data + offset_of(address);
}

template <int BYTES>
[[gnu::always_inline]] char* writable(Address address, u64 alignment) {
  const Region& region = holder(address, BYTES, alignment, WRITE_OUT_OF_BOUNDS);
  if (!region.written) bad_access(address, WRITE_READ_ONLY);
  char* data = region.data + offset_of(address);
  __builtin_memset(region.written + offset_of(address), 0xff, BYTES);
  return data;
}

// Scheduling

u32 in_order(u32 index, u32 count) { return dispatch.grid.reversed ? count - 1 - index : index; }

[[gnu::always_inline]] void resume(u32 thread, Context* from) {
  kiln_position.local = thread;
  kiln_leads = thread % LANES == 0;
  kiln_switch(from, fibres[thread]);
}

// Each lane hands over to the next, and the last to the scheduler.
[[gnu::always_inline]] void stop(Wait wait, Site site) {
  u32 thread = kiln_position.local;
  stops[thread % LANES] = {wait, site, kiln_matrix_marks};
  kiln_matrix_marks = 0;
  if (thread == last_thread) return kiln_switch(&fibres[thread], scheduler);
  resume(dispatch.grid.reversed ? thread - 1 : thread + 1, &fibres[thread]);
}

void run_fibre() {
  kiln_thread();
  stop(EXIT, 0);
}

void require_same_place(Stop expected, Stop found, u32 thread) {
  if (found.wait == expected.wait && found.site == expected.site) return;
  kiln_position.local = thread;
  bool simd = found.wait == SIMDGROUP || expected.wait == SIMDGROUP;
  Site site = found.wait > expected.wait ? found.site : expected.site;
  finish(simd ? DIVERGENT_SIMD : DIVERGENT_BARRIER, line_of(site));
}

// Runs the simdgroup to its next threadgroup barrier, or to its end.
Stop run_simdgroup(u32 first) {
  u32 lanes = __builtin_elementwise_min(LANES, kiln_position.group_size - first);
  bool partial = lanes < LANES || kiln_position.group_size < dispatch.grid.group_size;
  last_thread = first + in_order(lanes - 1, lanes);
  do {
    round ^= 1;
    resume(first + in_order(0, lanes), &scheduler);
    for (u32 lane = 1; lane < lanes; ++lane) {
      require_same_place(stops[0], stops[lane], first + lane);
      if (stops[lane].matrix_marks != stops[0].matrix_marks) {
        kiln_position.local = first + lane;
        finish(DIVERGENT_MATRIX);
      }
    }
    if (partial && (stops[0].wait != EXIT || stops[0].matrix_marks))
      finish(PARTIAL_GROUP, line_of(stops[0].site));
  } while (stops[0].wait == SIMDGROUP);
  return stops[0];
}

char* stack_top(u32 index) { return dispatch.stacks + u64(index + 1) * dispatch.stack_bytes; }

void run_cooperative_group() {
  u32 size = kiln_position.group_size, simdgroups = (size + LANES - 1) / LANES;
  for (u32 thread = 0; thread < size; ++thread)
    fibres[thread] = start(stack_top(thread), run_fibre);
  Stop reached;
  do {
    __builtin_memset(group_marks, 0, sizeof group_marks);
    reached = run_simdgroup(in_order(0, simdgroups) * LANES);
    for (u32 index = 1; index < simdgroups; ++index) {
      u32 first = in_order(index, simdgroups) * LANES;
      require_same_place(reached, run_simdgroup(first), first);
    }
    for (kiln_position.local = 1; kiln_position.local < size; ++kiln_position.local)
      if (group_marks[kiln_position.local] != group_marks[0]) finish(DIVERGENT_TENSOR);
  } while (reached.wait != EXIT);
}

void run_independent_group() {
  for (u32 index = 0, size = kiln_position.group_size; index < size; ++index) {
    kiln_position.local = in_order(index, size);
    kiln_thread();
  }
}

void run_grid() {
  Position& at = kiln_position;
  at.threads = dispatch.grid.threads;
  at.full_group_size = __builtin_elementwise_min(dispatch.grid.group_size, at.threads);
  at.groups = (at.threads - 1) / at.full_group_size + 1;
  kiln_matrix_marks = 0;
  for (u32 index = dispatch.grid.start; index < dispatch.grid.end; ++index) {
    at.group = in_order(index, at.groups);
    at.group_size =
        __builtin_elementwise_min(at.full_group_size, at.threads - at.group * at.full_group_size);
    for (u32 i = 0; i < dispatch.region_count; ++i) {
      const Region& region = regions[i];
      if (region.per_group) __builtin_memset(region.written, 0, region.size);
    }
    dispatch.cooperative ? run_cooperative_group() : run_independent_group();
  }
  finish(NONE);
}

// Matrices

typedef float Row __attribute__((ext_vector_type(8), aligned(4)));

// One test for all eight rows. Where it fails, they are checked one by one to name the fault.
[[gnu::always_inline]] bool plainly_readable(Address first, u64 pitch) {
  using Flags = int __attribute__((ext_vector_type(8)));
  const Region& region = regions[region_of(first)];
  long offset = offset_of(first);
  if (offset < 0 || offset % 4 || pitch > region.size) return false;
  if (offset + 7 * pitch + sizeof(Row) > region.size) return false;
  if (!region.written) return true;
  Flags all = -1, flags;
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    __builtin_memcpy(&flags, region.written + offset + row * pitch, sizeof flags);
    all &= flags;
  }
  return __builtin_reduce_and(all) == -1;
}

// Two rounds of interleaving transpose each 4x4 quarter; then two quarters change places.
[[gnu::always_inline]] void transpose_in_place(Row (&rows)[8]) {
  for (int pass = 0; pass < 2; ++pass) {
    Row woven[8];
    for (int pair = 0; pair < 4; ++pair) {
      const Row a = rows[pair / 2 * 4 + pair % 2], b = rows[pair / 2 * 4 + pair % 2 + 2];
      woven[2 * pair] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
      woven[2 * pair + 1] = __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    }
    __builtin_memcpy(rows, woven, sizeof woven);
  }
  for (int row = 0; row < 4; ++row) {
    const Row upper = rows[row], lower = rows[row + 4];
    rows[row] = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11);
    rows[row + 4] = __builtin_shufflevector(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// The start of every record that clang's sanitizers pass to a handler.
struct Location {
  const char* file;
  u32 line;
  u32 line_in_kernel() const { return __builtin_strstr(file, "metal_stdlib") ? 0 : line; }
};

}  // namespace

extern "C" {

[[gnu::visibility("default")]] void kiln_run(const Dispatch* request, Fault* outcome) {
  dispatch = *request;
  __builtin_memcpy(regions, dispatch.regions, dispatch.region_count * sizeof(Region));
  kiln_switch(&caller, start(stack_top(MAX_THREADS), run_grid));
  *outcome = fault;
}

void kiln_threadgroup_barrier(Site site) { stop(THREADGROUP, site); }

const void* kiln_exchange(u32 bits, Site site) {
  u32* lanes = exchanges[round];
  lanes[kiln_position.local % LANES] = bits;
  stop(SIMDGROUP, site);
  return lanes;
}

void kiln_bad_lane(Site site) { finish(BAD_LANE, line_of(site)); }

void kiln_tensor_op(Site site, u64 operands, u32 threads) {
  if (threads == LANES) kiln_matrix_marks += site + operands;
  else if (threads == kiln_position.group_size) group_marks[kiln_position.local] += site + operands;
  else finish(BAD_SCOPE, line_of(site));
}

void kiln_matrix_fill(float* matrix, float value) {
  for (int i = 0; i < 64; ++i) matrix[i] = value;
}

void kiln_matrix_load(float* matrix, Address first, u64 stride, bool transpose) {
  u64 pitch = stride * sizeof(float);
  if (!plainly_readable(first, pitch))
#pragma nounroll
    for (int row = 0; row < 8; ++row) readable<sizeof(Row)>(first + row * pitch, alignof(Row));
  const char* data = regions[region_of(first)].data + offset_of(first);
  Row rows[8];
#pragma unroll
  for (int row = 0; row < 8; ++row) rows[row] = *reinterpret_cast<const Row*>(data + row * pitch);
  if (transpose) transpose_in_place(rows);
  __builtin_memcpy(matrix, rows, sizeof rows);
}

void kiln_matrix_store(const float* matrix, Address first, u64 stride, bool transpose) {
  Row rows[8];
  __builtin_memcpy(rows, matrix, sizeof rows);
  if (transpose) transpose_in_place(rows);
  for (int row = 0; row < 8; ++row)
    *reinterpret_cast<Row*>(writable<32>(first + row * stride * 4, 4)) = rows[row];
}

void kiln_matrix_multiply(float* d, const float* a, const float* b, const float* c) {
  Row sums[8];
  __builtin_memcpy(sums, c, sizeof sums);
#pragma unroll
  for (int k = 0; k < 8; ++k)
#pragma unroll
    for (int row = 0; row < 8; ++row)
      sums[row] = __builtin_elementwise_fma(
          Row(a[row * 8 + k]), reinterpret_cast<const Row*>(b)[k], sums[row]);
  __builtin_memcpy(d, sums, sizeof sums);
}

// instrument.py puts a call to one of these before each access, and before each signed `%`.

#define ACCESSORS(BYTES)                                                                    \
  const char* kiln_load_##BYTES(Address address, u64 alignment) {   \
    const char* data = readable<BYTES>(address, alignment);                                 \
    __builtin_prefetch(data + PREFETCH_BYTES);                                              \
    return data;                                                                            \
  }                                                                                         \
  char* kiln_store_##BYTES(Address address, u64 alignment) {        \
    return writable<BYTES>(address, alignment);                                             \
  }
ACCESSORS(1) ACCESSORS(2) ACCESSORS(4) ACCESSORS(8) ACCESSORS(16) ACCESSORS(32)

void kiln_bad_store(Address address, long bytes) {
  holder(address, bytes, 1, WRITE_OUT_OF_BOUNDS);
  bad_access(address, MISALIGNED);
}

void kiln_negative_remainder() { finish(NEGATIVE_REMAINDER); }

// clang's own checks call these.

#define HANDLER(NAME, PROBLEM)                                \
  void __ubsan_handle_##NAME##_abort(const Location* where) { \
    finish(PROBLEM, where->line_in_kernel());                 \
  }
HANDLER(add_overflow, SIGNED_OVERFLOW)
HANDLER(sub_overflow, SIGNED_OVERFLOW)
HANDLER(mul_overflow, SIGNED_OVERFLOW)
HANDLER(negate_overflow, SIGNED_OVERFLOW)
HANDLER(divrem_overflow, BAD_DIVISION)
HANDLER(shift_out_of_bounds, BAD_SHIFT)
void __ubsan_handle_out_of_bounds_abort(const Location* where, long index) {
  finish(BAD_INDEX, where->line_in_kernel(), 0, int(index));  // the index is not sign-extended
}
void __ubsan_handle_local_out_of_bounds_abort() { finish(LOCAL_OUT_OF_BOUNDS); }

// The compiler's name for float to bfloat: to nearest, ties to even, and a NaN stays one.
__bf16 __truncsfbf2(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  bits = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, static_cast<unsigned short>(bits >> 16));
}
}

}  // namespace kiln_host
