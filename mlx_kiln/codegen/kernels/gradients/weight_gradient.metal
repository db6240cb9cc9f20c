{# The tile sums over positions. A staged row is one position of a block of `tile.depth` channels. #}
%% set across = tile.depth // tile.lanes
%% set down = threads // across
%% set tiles_down = (products + tile.rows - 1) // tile.rows
%% set tiles_across = (outputs + tile.columns - 1) // tile.columns
%% set step_depth, own_depth = tile.depth, "steps * %d" % tile.depth
{# An operand with shorter vectors than `tile.lanes` is read in parts, each of which finds its own tap. #}
%% macro load(operand)
KILN_EACH(part, {{ operand.parts }}) {
  {{ locate(operand, "piece + part * %d" % (tile.lanes // operand.parts)) | trim }}
  {{ operand.code }}
}
%% endmacro
%% macro locate(operand, channel)
const int k = {{ channel }};
%% if operand is sameas gather
const bool live = is_inside && k < {{ products }};
const int c = group * {{ in_channels }} + int(uint(k) % {{ in_channels }}u);
%% for taps in window
const int tap{{ loop.index0 }} = int(uint(k) / {{ tap_products[loop.index0] }}u % {{ taps }}u);
%% endfor
%% else
const bool live = is_inside && k < {{ outputs }};
const int o = group * {{ outputs }} + k;
%% endif
%% endmacro
{# One step's loads. The tile supplies what surrounds each: `caller(operand, row of its staging area)`. #}
%% macro stage()
KILN_EACH(turn, {{ tile.depth // down }}) {
  const bool is_inside = position + turn * {{ down }} < positions;
  const kiln_index row = metal::min(position + turn * {{ down }}, positions - 1);
  const int i = 0;
  int origin[1][{{ window | length + 1 }}];
  {{ origin }}
  %% for operand, first, size, start in ((gather, "first_product", tile.rows, 0), (weights, "first_output", tile.columns, tile.rows))
  KILN_EACH(block, {{ size // tile.depth }}) {
    const int piece = {{ first }} + block * {{ tile.depth }} + stage_lane;
    %% if operand.is_copied
    {{ locate(operand, "piece") | trim }}
    %% endif
    {{ caller(operand, "%d + block * %d + turn * %d + stage_row" % (start, tile.depth, down)) | trim }}
  }
  %% endfor
}
position += {{ tile.depth }};
%% endmacro
const int worker = int(thread_position_in_threadgroup.x);
// Threadgroups that read the same positions run together, and so share them in the cache.
const int job = int(threadgroup_position_in_grid.x);
const int first_product = job % {{ tiles_down }} * {{ tile.rows }};
const int first_output = job / {{ tiles_down }} % {{ tiles_across }} * {{ tile.columns }};
const int group = job / {{ tiles_down * tiles_across }} % {{ groups }};
const int split = job / {{ tiles_down * tiles_across * groups }};
const int stage_row = worker / {{ across }};
const int stage_lane = worker % {{ across }} * {{ tile.lanes }};
const int steps = (metal::min(share, positions - split * share) + {{ tile.depth - 1 }}) / {{ tile.depth }};
int position = split * share + stage_row;
%% include "tile_%s.metal" % tile.name
threadgroup_barrier(mem_flags::mem_threadgroup);

const int r = worker % {{ tile.rows }};
const int own_outputs = first_product + r < {{ products }} ? metal::min({{ tile.columns }}, {{ outputs }} - first_output) : 0;
for (int n = worker / {{ tile.rows }}; n < own_outputs; n += {{ threads // tile.rows }}) {
  const kiln_index series = (kiln_index(split) * {{ groups }} + group) * {{ outputs }} + first_output + n;
  {{ partials }}[series * {{ products }} + first_product + r] = tile[r * {{ tile.stride }} + n];
}
