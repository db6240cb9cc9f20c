// What a kernel and the runtime know of each other.
#pragma once

namespace kiln_host {

using u32 = unsigned;
using u64 = unsigned long;

constexpr u32 LANES = 32;

// A device, constant or threadgroup pointer is never a machine address. Its top bits number the
// region that it was derived from, so an access is checked against that region and no other.
using Address = u64;
constexpr int REGION_SHIFT = 48;

// A place in the kernel's text.
using Site = u32;
constexpr Site site_of(u32 line, u32 column) { return line << 12 | column % 4096; }
constexpr u32 line_of(Site site) { return site >> 12; }

struct Position {
  u32 threads, full_group_size, groups;
  u32 group, group_size;
  u32 local;  // the index in the threadgroup
};

#pragma GCC visibility push(hidden)
extern "C" {

extern Position kiln_position;

// Lane 0 alone computes its simdgroup's matrix operations. Every lane sums a mark for each one
// that it passes, and the sums are compared when the lanes next meet.
extern u64 kiln_matrix_marks;

void kiln_thread();
void kiln_threadgroup_barrier(Site site);
// Waits for the whole simdgroup, and returns the value that each lane brought.
const void* kiln_exchange(u32 bits, Site site);
[[noreturn]] void kiln_bad_lane(Site site);

// Notes a tensor op that so many threads share. It holds none of them up.
void kiln_tensor_op(Site site, u64 operands, u32 threads);

void kiln_matrix_fill(float* matrix, float value);
void kiln_matrix_load(float* matrix, Address first, u64 stride, bool transpose);
void kiln_matrix_store(const float* matrix, Address first, u64 stride, bool transpose);
void kiln_matrix_multiply(float* d, const float* a, const float* b, const float* c);
}
#pragma GCC visibility pop

}  // namespace kiln_host
