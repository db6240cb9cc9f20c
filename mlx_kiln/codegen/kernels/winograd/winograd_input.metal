%% import "transforms.metal" as transforms
%% set shared = width.taps - 1
{# Reads the tile's columns from `first` to `stop`, and takes each to its points. #}
%% macro read(first, stop)
KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ stop - first }}) {
  const int inner_y = metal::clamp(top + i, 0, size_y - 1);
  const int inner_x = metal::clamp(left + {{ first }} + j, 0, size_x - 1);
  const bool inside = inner_y == top + i && inner_x == left + {{ first }} + j{{ " && inner_z == depth" if is_volume }};
  {{ gather }}
  KILN_EACH(e, {{ lanes }}) tile[i][{{ first }} + j][e] = inside ? x[e]{{ " * shrink" if headroom }} : 0.0f;
}
%% if height.points > 1
{{ transforms.along("kiln_to_points", "tile[k][%d + run]" % first, stop - first, lanes) | trim }}
%% endif
%% endmacro
%% include "item.metal"
{# A walk is the `steps` tiles of one tile row that a thread takes. #}
%% set planes = "planes" if is_volume else 1
const int column = int(item % {{ channels // lanes }}) * {{ lanes }};
const int plane = int(item / {{ channels // lanes }} % {{ planes }});
const int walk = int(item / {{ channels // lanes }} / {{ planes }});
const int tile_row = walk / walks_across, first_tile = walk % walks_across * steps;
const int image = metal::min(tile_row / tiles_down, images - 1);
const int top = tile_row % tiles_down * {{ height.tile }} - low_y;
int left = first_tile * {{ width.tile }} - low_x;
%% if is_volume
const int depth = plane - low_z, inner_z = metal::clamp(depth, 0, size_z - 1);
%% endif
%% if headroom
{{ transforms.range(peaks) | trim }}
// The inverse of a power of two is exact, and takes no division.
const float shrink = as_type<float>(0x7f000000 - as_type<int>(range)) * {{ headroom | literal }};
%% endif

// A thread walks along some tiles, and keeps the columns that neighbours share. Padding is read
// from the edge and then zeroed, so that no branch keeps the loads apart.
float tile[{{ height.points }}][{{ width.points }}][{{ lanes }}];
%% if shared
{{ read(0, shared) | trim }}
%% endif
for (int t = first_tile; t < metal::min(first_tile + steps, tiles_across); ++t, left += {{ width.tile }}) {
  const int row = (tile_row * tiles_across + t) * {{ planes }} + plane;
  if (row >= rows) break;
  {{ read(shared, width.points) | trim }}
  KILN_EACH(i, {{ height.points }}) {
    float points[{{ width.points }}][{{ lanes }}];
    KILN_EACH(j, {{ width.points }}) KILN_EACH(e, {{ lanes }}) points[j][e] = tile[i][j][e];
    %% if shared
    KILN_EACH(j, {{ shared }}) KILN_EACH(e, {{ lanes }}) tile[i][j][e] = points[{{ width.tile }} + j][e];
    {{ transforms.along("kiln_to_points", "points[k]", 1, lanes) | trim }}
    %% endif
    KILN_EACH(j, {{ width.points }}) {
      const kiln_index at = (kiln_index(i * {{ width.points }} + j) * rows + row) * {{ channels }} + column;
      {{ transforms.put(lanes, points ~ " + at", "points[j]", types[dtype]) | trim }}
    }
  }
}
