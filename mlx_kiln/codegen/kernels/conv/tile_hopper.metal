{# Leaves the products in `tile`, by NVIDIA's asynchronous copies and warpgroup multiplies. #}
%% import "hopper_pieces.metal" as pieces
%% set stage_bytes = (tile.rows + tile.columns) * 128
%% set steps = "steps" if by_positions is defined else (own_depth + tile.depth - 1) // tile.depth
{# With four stages, one multiply stays in flight while the next is set up. #}
%% set in_flight = 1 if tile.stages > 3 else 0
%% set ahead = tile.stages - 1 - in_flight
%% macro load_stage()
{{ pieces.fill_rows(stage, load, gather.views + weights.views, "own_piece + filling * %d" % stage_bytes, types[dtype]) | trim }}
filling = filling == {{ tile.stages - 1 }} ? 0 : filling + 1;
%% endmacro
float* const tile = kiln_shared_memory();
const uint staging = kiln_shared_address(tile);
const uint own_piece = staging + ((worker ^ stage_row) & 7) * 16;
// The shuffle tells the compiler that all of a warp has one value.
const uint warpgroup = metal::simd_shuffle(uint(worker) / 128u, ushort(0));
float sums[{{ tile.columns // 2 }}];
KILN_EACH(e, {{ tile.columns // 2 }}) sums[e] = 0.0f;

int filling = 0, reading = 0;
_Pragma("clang loop unroll_count(1)")
for (int early = 0; early < {{ ahead }}; ++early) {
  if (early < {{ steps }}) {
    {{ load_stage() | trim }}
  }
  kiln_commit_copies();
}
_Pragma("clang loop unroll_count(1)")
for (int done = 0; done < {{ steps }}; ++done) {
  kiln_await_copies<{{ ahead - 1 }}>();
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (done + {{ ahead }} < {{ steps }}) {
    {{ load_stage() | trim }}
  }
  kiln_commit_copies();
  const uint ready = staging + reading * {{ stage_bytes }};
  kiln_multiply(sums, ready + warpgroup * {{ 64 * 128 }}, ready + {{ tile.rows * 128 }});
  reading = reading == {{ tile.stages - 1 }} ? 0 : reading + 1;
  kiln_await_multiplies<{{ in_flight }}>();
}
kiln_await_multiplies<0>();
kiln_settle(sums);
threadgroup_barrier(mem_flags::mem_threadgroup);
float* const own_pair = tile + (worker / 32 * 16 + worker % 32 / 4) * {{ tile.stride }} + worker % 4 * 2;
KILN_EACH(n, {{ tile.columns // 4 }}) {
  *reinterpret_cast<float2*>(own_pair + n % 2 * {{ 8 * tile.stride }} + n / 2 * 8) = make_float2(sums[2 * n], sums[2 * n + 1]);
}
