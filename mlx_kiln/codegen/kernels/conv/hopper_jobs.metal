{# The frame of a threadgroup that stays on its core, and takes one job after another. #}
{# Its loads run some steps ahead, into the next job, while it finishes this one from its registers. #}
%% set ahead = tile.stages - 1 - in_flight
%% macro load_ahead()
if (loading_job < jobs) {
  if (loading_step == 0) {
    const int job = loading_job;
    {{ self.aim() | trim }}
  }
  const uint filled = staging + filling * {{ stage_bytes }};
  {{ self.load() | trim }}
  filling = filling == {{ tile.stages - 1 }} ? 0 : filling + 1;
  loading_step = loading_step == {{ steps - 1 }} ? 0 : loading_step + 1;
  loading_job += loading_step == 0 ? threadgroups : 0;
}
kiln_commit_copies();
%% endmacro
const int worker = int(thread_position_in_threadgroup.x);
float* const tile = kiln_shared_memory();
const uint staging = kiln_shared_address(tile);
// The shuffle tells the compiler that all of a warp has one value.
const uint warpgroup = metal::simd_shuffle(uint(worker) / 128u, ushort(0));
%% block start
%% endblock
int loading_job = int(threadgroup_position_in_grid.x), loading_step = 0, filling = 0, reading = {{ tile.stages - 1 }};
_Pragma("clang loop unroll_count(1)")
for (int early = 0; early < {{ ahead }}; ++early) {
  {{ load_ahead() | trim }}
}
_Pragma("clang loop unroll_count(1)")
for (int job = int(threadgroup_position_in_grid.x); job < jobs; job += threadgroups) {
  float sums[{{ tile.rows // 128 }}][{{ tile.columns // 2 }}];
  KILN_EACH(part, {{ tile.rows // 128 }}) KILN_EACH(e, {{ tile.columns // 2 }}) sums[part][e] = 0.0f;
  _Pragma("clang loop unroll_count(1)")
  for (int done = 0; done < {{ steps }}; ++done) {
    kiln_await_copies<{{ ahead - 1 }}>();
    threadgroup_barrier(mem_flags::mem_threadgroup);
    {{ load_ahead() | trim }}
    reading = reading == {{ tile.stages - 1 }} ? 0 : reading + 1;
    const uint ready = staging + reading * {{ stage_bytes }};
    %% block multiply
    %% endblock
    kiln_await_multiplies<{{ in_flight }}>();
  }
  kiln_await_multiplies<0>();
  KILN_EACH(part, {{ tile.rows // 128 }}) kiln_settle(sums[part]);
  %% block finish
  %% endblock
}
