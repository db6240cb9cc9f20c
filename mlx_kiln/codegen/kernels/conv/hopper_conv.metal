%% extends "hopper_jobs.metal"
%% import "hopper_pieces.metal" as pieces
%% set width = tile.columns // (sum_names | length)
%% import "conv_loads.metal" as loads with context
%% set stage_bytes = (tile.rows + tile.columns) * 128
%% set steps = (own_depth + tile.depth - 1) // tile.depth
{# With four stages, one multiply stays in flight while the next is set up. #}
%% set in_flight = 1 if tile.stages > 3 else 0
%% set lanes, run = cover.lanes, 4 * cover.lanes
%% macro place()
const int image = job / {{ tiles }} / blocks, first_row = job / {{ tiles }} % blocks * {{ tile.rows }};
const int block_rows = metal::min({{ tile.rows }}, rows - first_row);
%% endmacro

%% block start
const int stage_row = worker / 8, stage_lane = worker % 8 * 8;
const int stage_output = stage_row / {{ run }} * {{ run }} + stage_row % 8 / 2 * {{ lanes }} + stage_row % {{ run }} / 8 * 2 + stage_row % 2;
int origin[{{ loads.own_rows }}][{{ window | length + 1 }}], first_column = 0, k = 0;
%% endblock

%% block aim
{{ place() | trim }}
first_column = job % {{ tiles }} * {{ width }};
{{ loads.aim() | trim }}
%% endblock

%% block load
{{ pieces.fill_rows(loads.stage, loads.load, gather.views + weights.views, "filled + ((worker ^ stage_row) & 7) * 16", types[dtype]) | trim }}
%% endblock

%% block multiply
kiln_multiply(sums[0], ready + warpgroup * {{ 64 * 128 }}, ready + {{ tile.rows * 128 }});
%% endblock

%% block finish
// Rows and vectors past the end repeat the last one, and store the same again. So no load waits behind a branch.
{{ place() | trim }}
KILN_EACH(run, {{ width // run }}) KILN_EACH(half_of_rows, 2) {
  const kiln_index row = kiln_index(image) * rows + first_row + metal::min(worker / 32 * 16 + worker % 32 / 4 + 8 * half_of_rows, block_rows - 1);
  %% set column = "job %% %s * %d + run * %d + worker %% 4 * %d" % (tiles, width, run, lanes)
  const int column = {{ "metal::min(%s, %d)" % (column, outputs - lanes) if has_ragged_columns else column }};
  %% for name in sum_names
  float {{ name }}[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) {{ name }}[e] = {{ pieces.own_sum(0, "run + %d" % (loop.index0 * width // run), lanes) | trim }};
  %% endfor
  {{ epilogue }}
}
%% endblock
