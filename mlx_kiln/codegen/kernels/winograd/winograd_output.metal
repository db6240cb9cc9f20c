%% import "reductions.metal" as reductions
%% import "transforms.metal" as transforms
%% set lanes = cover.lanes
{{ reductions.place(cover, column_tiles) }}
const int tiles = tiles_down * tiles_across;
const bool active = column < {{ outputs }} && thread_row < {{ cover.down }};
const int first_piece = block * steps * {{ cover.down }};
const int block_pieces = active ? metal::min(steps * {{ cover.down }}, pieces - first_piece) : 0;
%% if ranges
float scale[{{ lanes }}];
KILN_EACH(e, {{ lanes }}) scale[e] = active ? {{ scales }}[column + e] : 0.0f;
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
  %% if ranges
  float range = {{ row_ranges }}[row];
  %% if depth.taps > 1
  // The product added up several planes. If their ranges differ, which is rare, it is made again.
  // A plane of zeros has no range, and agrees with any.
  bool agree = true;
  KILN_EACH(tap, {{ depth.taps - 1 }}) {
    const float next = {{ row_ranges }}[row + 1 + tap];
    agree = agree && (next == range || next == 0.0f || range == 0.0f);
    range = metal::fmax(range, next);
  }
  for (int point = 0; !agree && point < {{ height.points * width.points }}; ++point) {
    const kiln_index first_value = (kiln_index(point) * (rows + {{ depth.taps - 1 }}) + row) * {{ inputs }};
    const kiln_index first_weight = kiln_index(point) * {{ depth.taps * inputs * outputs }} + column;
    float sum[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) sum[e] = 0.0f;
    _Pragma("clang loop unroll_count(2)")
    for (int k = 0; k < {{ depth.taps * inputs }}; ++k) {
      const float share = {{ row_ranges }}[row + k / {{ inputs }}] * kiln_inverse(range);
      const float x = share * float({{ points }}[first_value + k]);
      KILN_EACH(e, {{ lanes }}) sum[e] += x * float({{ weights }}[first_weight + k * {{ outputs }} + e]);
    }
    // An index that is not a constant would move the tile out of registers.
    KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ width.points }}) KILN_EACH(e, {{ lanes }}) {
      tile[i][j][e] = point == i * {{ width.points }} + j ? sum[e] : tile[i][j][e];
    }
  }
  %% endif
  float grow[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) grow[e] = scale[e] * range;
  %% endif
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
    float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = tile[i][j][e]{{ " * grow[e]" if ranges }};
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
{{ reductions.store_moments(partials, cover, unit, threads, "scratch", "active", phases, channels) | trim }}
%% endif
