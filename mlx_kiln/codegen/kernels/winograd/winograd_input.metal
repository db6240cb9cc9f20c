%% import "transforms.metal" as transforms
%% set shared, planes = width.taps - 1, "planes" if is_volume else 1
%% set is_cubic = depth.points > 1
{# Reads the tile's columns from `first` to `stop`, and takes each to its points. #}
%% macro read(first, stop)
KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ stop - first }}) {
  const int inner_y = metal::clamp(top + i, 0, size_y - 1);
  const int inner_x = metal::clamp(left + {{ first }} + j, 0, size_x - 1);
  {{ gather }}
  KILN_EACH(e, {{ lanes }}) tile[i][{{ first }} + j][e] = x[e]{{ " * factor[e]" if ranges }};
}
if (has_padded_rows || left + {{ first }} < 0 || left + {{ stop }} > size_x) {
  KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ stop - first }}) {
    const bool inside = uint(top + i) < uint(size_y) && uint(left + {{ first }} + j) < uint(size_x){{ " && inner_z == depth" if is_volume }};
    KILN_EACH(e, {{ lanes }}) tile[i][{{ first }} + j][e] = inside ? tile[i][{{ first }} + j][e] : 0.0f;
  }
}
%% if ranges
KILN_EACH(j, {{ stop - first }}) {
  column_peaks[{{ first }} + j] = 0.0f;
  KILN_EACH(i, {{ height.points }}) KILN_EACH(e, {{ lanes }}) kiln_widen(column_peaks[{{ first }} + j], tile[i][{{ first }} + j][e]);
}
%% endif
%% if height.points > 1
{{ transforms.along("kiln_to_points", "tile[k][%d + run]" % first, stop - first, lanes, height.points) | trim }}
%% endif
%% endmacro
{# The range of the walk's tile at `turn`, from the peaks that the team's threads found. #}
%% macro find_range()
float peak = 0.0f;
for (int part = 0; part < {{ team.size }}; part += {{ team.shuffled }}) {
  kiln_widen(peak, peaks[turn * {{ most_threads }} + worker - member + part]);
}
const float range = kiln_range(peak);
%% endmacro
{# Each plane's thread hands over a row of points, and takes some of its columns through the depth. #}
%% macro transform_depth()
KILN_EACH(j, {{ width.points }}) KILN_EACH(e, {{ lanes }}) {
  exchange[((i % 2 * {{ width.points }} + j) * {{ lanes }} + e) * {{ most_threads }} + worker] = points[j][e];
}
threadgroup_barrier(mem_flags::mem_threadgroup);
KILN_EACH(round, {{ -(-width.points // depth.points) }}) {
  const int j = round * {{ depth.points }} + own_plane;
  if (stores && j < {{ width.points }}) {
    float deep[{{ depth.points }}][{{ lanes }}];
    KILN_EACH(k, {{ depth.points }}) KILN_EACH(e, {{ lanes }}) {
      deep[k][e] = exchange[((i % 2 * {{ width.points }} + j) * {{ lanes }} + e) * {{ most_threads }} + k * {{ across }} + own_vector];
    }
    {{ transforms.along("kiln_to_points", "deep[k]", 1, lanes, depth.points) | trim }}
    KILN_EACH(k, {{ depth.points }}) {
      const int point = (k * {{ height.points }} + i) * {{ width.points }} + j;
      const kiln_index at = (kiln_index(point) * rows + row) * {{ channels }} + column;
      {{ transforms.put(lanes, points ~ " + at", "deep[k]", types[dtype]) | trim }}
    }
  }
}
%% endmacro
{# Transforms this thread's channels of each tile of the walk. #}
%% macro transform_tiles()
%% if is_cubic
for (int first_column = 0; first_column < {{ channels }}; first_column += {{ across * lanes }}) {
  // Spare threads repeat another's work, since all must reach the barriers.
  const int wanted = first_column + own_vector * {{ lanes }}, column = metal::min(wanted, {{ channels }} - {{ lanes }});
  const bool stores = column == wanted && worker < {{ across * depth.points }};
%% else
for (int column = member * {{ lanes }}; count > 0 && column < {{ channels }}; column += {{ team.size * lanes }}) {
%% endif
  float tile[{{ height.points }}][{{ width.points }}][{{ lanes }}]{{ ", column_peaks[%d]" % width.points if ranges }};
  for (int turn = 0; turn < count; ++turn) {
    const int row = first_row + turn * {{ planes }};
    const int left = (first_tile + turn) * {{ width.tile }} - low_x;
    %% if ranges
    float shrink = kiln_inverse(KILN_USUAL_RANGE);
    if (is_retry) {
      {{ find_range() | trim }}
      shrink = kiln_inverse(range);
    }
    float factor[{{ lanes }}];
    KILN_EACH(e, {{ lanes }}) factor[e] = {{ balance }}[column + e] * (shrink * {{ ranges.headroom | literal }});
    %% endif
    %% if shared
    if (turn == 0{{ " || is_retry" if ranges }}) {
      {{ read(0, shared) | trim }}
    }
    %% endif
    {{ read(shared, width.points) | trim }}
    %% if ranges
    if (!is_retry) {
      float peak = peaks[turn * {{ most_threads }} + worker];
      KILN_EACH(j, {{ width.points }}) kiln_widen(peak, column_peaks[j] * {{ (2 ** ranges.usual / ranges.headroom) | literal }});
      peaks[turn * {{ most_threads }} + worker] = peak;
    }
    %% if shared
    KILN_EACH(j, {{ shared }}) column_peaks[j] = column_peaks[{{ width.tile }} + j];
    %% endif
    %% endif
    KILN_EACH(i, {{ height.points }}) {
      float points[{{ width.points }}][{{ lanes }}];
      KILN_EACH(j, {{ width.points }}) KILN_EACH(e, {{ lanes }}) points[j][e] = tile[i][j][e];
      %% if shared
      KILN_EACH(j, {{ shared }}) KILN_EACH(e, {{ lanes }}) tile[i][j][e] = points[{{ width.tile }} + j][e];
      {{ transforms.along("kiln_to_points", "points[k]", 1, lanes, width.points) | trim }}
      %% endif
      %% if is_cubic
      {{ transform_depth() | trim }}
      %% else
      KILN_EACH(j, {{ width.points }}) {
        const kiln_index at = (kiln_index(i * {{ width.points }} + j) * rows + row) * {{ channels }} + column;
        {{ transforms.put(lanes, points ~ " + at", "points[j]", types[dtype]) | trim }}
      }
      %% endif
    }
  }
}
%% endmacro
// A team of threads has all the channels of a walk: up to `steps` tiles of one row, in one plane.
// Each keeps the columns that neighbouring tiles share. Padding is read from the edge and then
// zeroed, so that no branch keeps the loads apart, and an inner tile tests nothing.
const int worker = int(thread_position_in_threadgroup.x), member = worker % {{ team.size }};
%% if is_cubic
const int item = int(threadgroup_position_in_grid.x);
%% else
const int item = int(threadgroup_position_in_grid.x) * {{ team.count }} + worker / {{ team.size }};
%% endif
const int plane = item % {{ planes }}, walk = item / {{ planes }};
const int tile_row = walk / walks_across, first_tile = walk % walks_across * steps;
const int image = metal::min(tile_row / tiles_down, images - 1);
const int top = tile_row % tiles_down * {{ height.tile }} - low_y;
%% if is_cubic
// Here the team is the whole threadgroup, and has all the planes of a tile.
const int own_plane = metal::min(worker / {{ across }}, {{ depth.points - 1 }}), own_vector = worker % {{ across }};
const int depth = plane * {{ depth.tile }} + own_plane - low_z, inner_z = metal::clamp(depth, 0, size_z - 1);
threadgroup float exchange[{{ 2 * width.points * lanes * most_threads }}];
%% elif is_volume
const int depth = plane - low_z, inner_z = metal::clamp(depth, 0, size_z - 1);
%% endif
const bool has_padded_rows = top < 0 || top + {{ height.points }} > size_y{{ " || inner_z != depth" if is_volume }};
const int first_row = (tile_row * tiles_across + first_tile) * {{ planes }} + plane;
const int tiles_left = metal::min(tiles_across - first_tile, (rows - first_row + {{ planes }} - 1) / {{ planes }});
%% if is_cubic
const int count = metal::min(steps, tiles_left);
%% else
const int count = worker < {{ team.count * team.size }} ? metal::min(steps, tiles_left) : 0;
%% endif

%% if ranges
// A tile's range is known only once all its channels are read. So the usual one is tried, and the
// team goes again if that was wrong. Waiting for each tile's would stall every walk.
threadgroup float peaks[{{ most_steps * most_threads }}];
KILN_EACH(turn, {{ most_steps }}) peaks[turn * {{ most_threads }} + worker] = 0.0f;
_Pragma("clang loop unroll_count(1)")
for (bool is_retry = false;; is_retry = true) {
  {{ transform_tiles() | trim }}
  if (is_retry) break;

  KILN_EACH(turn, {{ most_steps }}) {
    float peak = peaks[turn * {{ most_threads }} + worker];
    for (int reach = 1; reach < {{ team.shuffled }}; reach *= 2) {
      kiln_widen(peak, metal::simd_shuffle_xor(peak, ushort(reach)));
    }
    peaks[turn * {{ most_threads }} + worker] = peak;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  bool is_usual = true;
  for (int turn = 0; turn < count; ++turn) {
    {{ find_range() | trim }}
    if (member == 0) {{ row_ranges }}[first_row + turn * {{ planes }}] = peak > 0.0f ? range : 0.0f;
    is_usual = is_usual && range == KILN_USUAL_RANGE;
  }
  if (is_usual) break;
}
%% else
{{ transform_tiles() | trim }}
%% endif
