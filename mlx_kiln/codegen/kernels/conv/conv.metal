%% import "reductions.metal" as reductions
%% set width = cover.across * cover.lanes
%% import "conv_loads.metal" as loads with context
%% set stage, load = loads.stage, loads.load
{{ reductions.place(cover, tiles) }}
const int first_row = block * {{ tile.rows }};
const int block_rows = metal::min({{ tile.rows }}, rows - first_row);
const int stage_row = worker / {{ loads.across }}, stage_output = stage_row;
const int stage_lane = worker % {{ loads.across }} * {{ tile.lanes }};

// Rows and columns past the end repeat the last one, and are dropped in the epilogue.
int origin[{{ loads.own_rows }}][{{ window | length + 1 }}], k;
{{ loads.aim() | trim }}
%% include "tile_%s.metal" % tile.name
threadgroup_barrier(mem_flags::mem_threadgroup);

%% if unit
{{ reductions.start_run(cover, unit) }}
%% endif
const bool has_column = column < {{ outputs }}{{ " && thread_row < %d" % cover.down if threads % cover.across }};
_Pragma("clang loop unroll_count(4)")
for (int r = thread_row; r < (has_column ? block_rows : 0); r += {{ cover.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  %% for name in sum_names
  float {{ name }}[{{ cover.lanes }}]; KILN_EACH(e, {{ cover.lanes }}) {{ name }}[e] = tile[r * {{ tile.stride }} + {{ "%d + " % width if loop.index0 }}worker % {{ cover.across }} * {{ cover.lanes }} + e];
  %% endfor
  {{ epilogue }}
  %% if unit
  {{ reductions.extend_run(cover, unit) | trim }}
  %% endif
}
%% if unit
{{ reductions.start_moments(cover, unit) | trim }}
{{ reductions.end_run(cover, unit) | trim }}
threadgroup_barrier(mem_flags::mem_threadgroup);
{{ reductions.store_moments(partials, cover, unit, threads, "tile", phases, outputs, channels) | trim }}
%% endif
