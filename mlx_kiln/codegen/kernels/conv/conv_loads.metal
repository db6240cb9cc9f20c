{# Each step, a thread stages the same `tile.lanes` products for several rows and columns of the tile. #}
%% set across = tile.depth // tile.lanes
%% set down = threads // across
%% set own_rows = tile.rows // down
%% set own_columns = (tile.columns + down - 1) // down
{# Under a gate, the tile has `width` columns of each half, and `outputs` is those of one half. #}
%% set is_gated = sum_names | length > 1
%% macro is_live(product)
{{ "%s < %s" % (product, depth) if has_ragged_depth else "true" -}}
%% endmacro
{# The channel and the taps of one of a window's products. Without `in_channels`, it has one tap. #}
%% macro locate(product)
const int c = {{ "int(uint(%s) %% %du)" % (product, in_channels) if in_channels else product }}{{ " + first_column / %d * %d" % (group_outputs, in_channels) if group_outputs }};
%% for taps in window
const int tap{{ loop.index0 }} = {{ "int(uint(%s) / %du %% %du)" % (product, tap_products[loop.index0], taps) if in_channels else 0 }};
%% endfor
%% endmacro
{# An operand with shorter vectors than `tile.lanes` is read in parts, each of which finds its own tap. #}
%% macro load(operand)
%% if operand.parts == 1
{{ operand.code }}
%% else
KILN_EACH(part, {{ operand.parts }}) {
  const int product = k + part * {{ tile.lanes // operand.parts }};
  const bool live = {{ is_live("product") }};
  %% if operand is sameas gather
  {{ locate("product") | trim }}
  %% endif
  {{ operand.code }}
}
%% endif
%% endmacro
{# One step's loads. The tile supplies what surrounds each: `caller(operand, row of its staging area)`. #}
%% macro stage()
const bool live = {{ is_live("k") }};
%% if gather.parts == 1
{{ locate("k") | trim }}
%% endif
KILN_EACH(i, {{ own_rows }}) {
  {{ caller(gather, "stage_row + i * %d" % down) | trim }}
}
KILN_EACH(i, {{ own_columns }}) {
  %% if tile.columns % down
  if (stage_row + i * {{ down }} >= {{ tile.columns }}) break;
  %% endif
  %% set place = "stage_output + i * %d" % down
  %% set o = "first_column + " ~ ("(%s) %% %d" % (place, width) if is_gated else place)
  %% set last = "%s - %d + stage_output %% %d" % (outputs, cover.lanes, cover.lanes)
  const int o = {{ "metal::min(%s, %s)" % (o, last) if has_ragged_columns else o }}{{ " + (%s) / %d * %s" % (place, width, outputs) if is_gated }};
  {{ caller(weights, "%d + stage_row + i * %d" % (tile.rows, down)) | trim }}
}
k += {{ tile.depth }};
%% endmacro
{# Finds where the windows of a thread's rows start, and its first product. #}
%% macro aim()
KILN_EACH(i, {{ own_rows }}) {
  const kiln_index row = {{ "kiln_index(image) * rows + " if splits == 1 }}first_row + metal::min(stage_row + i * {{ down }}, block_rows - 1);
  {{ origin }}
}
%% if splits > 1
// Here an "image" is one share of the products, for all the rows.
%% endif
k = stage_lane{{ " + image * %s" % own_depth if splits > 1 }};
%% endmacro
