%% import "reductions.metal" as reductions
%% import "transforms.metal" as transforms
%% set lanes = cover.lanes
{{ reductions.place(cover, column_tiles) }}
const int tiles = tiles_down * tiles_across;
const bool active = column < {{ outputs }} && thread_row < {{ cover.down }};
const int first_piece = block * steps * {{ cover.down }};
const int block_pieces = active ? metal::min(steps * {{ cover.down }}, pieces - first_piece) : 0;
%% if scales
{{ transforms.range(peaks) | trim }}
float grow[{{ lanes }}];
KILN_EACH(e, {{ lanes }}) grow[e] = active ? {{ scales }}[column + e] * range : 0.0f;
%% endif
%% if unit
{{ reductions.start_moments(cover, unit) }}
%% endif

{# A piece is one plane of one tile. #}
for (int r = thread_row; r < block_pieces; r += {{ cover.down }}) {
  %% if is_volume
  const int place = (first_piece + r) / results_z, at_z = (first_piece + r) % results_z;
  const int row = (image * tiles + place) * planes + at_z;
  %% else
  const int place = first_piece + r, row = image * tiles + place;
  %% endif
  const int top = place / tiles_across * {{ height.tile }}, left = place % tiles_across * {{ width.tile }};
  const int stored_row = row % {{ ways }} * (rows / {{ ways }}) + row / {{ ways }};

  float tile[{{ height.points }}][{{ width.points }}][{{ lanes }}];
  KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ width.points }}) {
    const kiln_index at = (kiln_index(i * {{ width.points }} + j) * rows + stored_row) * {{ outputs }} + column;
    %% if is_vector
    kiln_fetch(tile[i][j], {{ products }} + at);
    %% else
    KILN_EACH(e, {{ lanes }}) tile[i][j][e] = float({{ products }}[at + e]);
    %% endif
  }
  %% if width.points > 1
  {{ transforms.along("kiln_from_points<%d>" % width.tile, "tile[run][k]", height.points, lanes) | trim }}
  %% endif
  %% if height.points > 1
  {{ transforms.along("kiln_from_points<%d>" % height.tile, "tile[k][run]", width.tile, lanes) | trim }}
  %% endif

  %% if unit
  {{ reductions.start_run(cover, unit) | trim }}
  %% endif
  %% macro finish(guarded)
  KILN_EACH(i, {{ height.tile }}) KILN_EACH(j, {{ width.tile }}) {
    const int at_y = top + i, at_x = left + j;
    %% if guarded
    if (at_y >= results_y || at_x >= results_x) continue;
    %% endif
    float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = tile[i][j][e]{{ " * grow[e]" if scales }};
    {{ epilogue }}
    %% if unit
    {{ reductions.extend_run(cover, unit) | trim }}
    %% endif
  }
  %% endmacro
  // A whole tile has no branch between its loads.
  if (top + {{ height.tile }} <= results_y && left + {{ width.tile }} <= results_x) {
    {{ finish(false) | trim }}
  } else {
    {{ finish(true) | trim }}
  }
  %% if unit
  {{ reductions.end_run(cover, unit) | trim }}
  %% endif
}
%% if unit

threadgroup float scratch[{{ 3 * threads * lanes // unit }}];
{{ reductions.store_moments(partials, cover, unit, threads, "scratch", "active", outputs, channels) | trim }}
%% endif
