%% import "reductions.metal" as reductions
{# Each step, a thread stages the same `lanes` products for several rows and columns of the tile. #}
%% set across = tile.depth // lanes
%% set down = threads // across
%% set own_rows = tile.rows // down
%% set own_columns = (tile.columns + down - 1) // down
{# Moves whole multiples of the channel count into the taps, so the main loop never divides. #}
%% macro carry()
%% if window
while (c >= {{ in_channels }}) {
  c -= {{ in_channels }};
  ++tap{{ window | length - 1 }};
  %% for axis in range(window | length - 1, 0, -1)
  if (tap{{ axis }} == {{ window[axis] }}) { tap{{ axis }} = 0; ++tap{{ axis - 1 }}; }
  %% endfor
}
%% endif
%% endmacro
{# One step's loads. The tile supplies what surrounds each: `caller(load, row of its staging area)`. #}
%% macro stage()
const bool live = k < {{ depth }};
KILN_EACH(i, {{ own_rows }}) {
  {{ caller(gather, "stage_row + i * %d" % down) | trim }}
}
KILN_EACH(i, {{ own_columns }}) {
  %% if tile.columns < down
  if (stage_row >= {{ tile.columns }}) break;
  %% endif
  const int o = first_column + stage_row + i * {{ down }};
  {{ caller(weights, "%d + stage_row + i * %d" % (tile.rows, down)) | trim }}
}
k += {{ tile.depth }};
c += {{ tile.depth }};
{{ carry() | trim }}
%% endmacro
{{ reductions.place(cover, tiles) }}
const int first_row = block * {{ tile.rows }};
const int block_rows = metal::min({{ tile.rows }}, rows - first_row);
const int stage_row = worker / {{ across }};
const int stage_lane = worker % {{ across }} * {{ lanes }};

// Rows past the end repeat the last one, and are dropped in the epilogue.
int origin[{{ own_rows }}][{{ window | length + 1 }}];
KILN_EACH(i, {{ own_rows }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + metal::min(stage_row + i * {{ down }}, block_rows - 1);
  {{ origin }}
}
int k = stage_lane, c = stage_lane{% for _ in window %}, tap{{ loop.index0 }} = 0{% endfor %};
{{ carry() }}
%% include "tile_%s.metal" % tile.name
threadgroup_barrier(mem_flags::mem_threadgroup);

%% if unit
{{ reductions.start_moments(cover, unit) }}
%% endif
_Pragma("clang loop unroll_count(4)")
for (int r = thread_row; r < (column < {{ outputs }} ? block_rows : 0); r += {{ cover.down }}) {
  const kiln_index row = kiln_index(image) * rows + first_row + r;
  float y[{{ cover.lanes }}]; KILN_EACH(e, {{ cover.lanes }}) y[e] = tile[r * {{ tile.stride }} + worker % {{ cover.across }} * {{ cover.lanes }} + e];
  {{ epilogue }}
  %% if unit
  {{ reductions.observe(cover, unit) | trim }}
  %% endif
}
%% if unit
threadgroup_barrier(mem_flags::mem_threadgroup);
{{ reductions.store_moments(partials, cover, unit, threads, "tile", "column < %d" % outputs, outputs, channels) | trim }}
%% endif
