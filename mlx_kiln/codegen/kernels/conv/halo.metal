%% import "reductions.metal" as reductions
%% set halo_width = tile_width + width.taps - 1
%% set pixels = (tile_height + height.taps - 1) * halo_width
%% set across = chunk // lanes
%% set pitch = chunk + 4
%% set columns = slices * own_outputs
%% set sharers = threads // 32 // slices
{{ reductions.place(cover, column_tiles) }}
const int at_z = block / (tiles_down * tiles_across);
const int top = block / tiles_across % tiles_down * {{ tile_height }}, left = block % tiles_across * {{ tile_width }};
{# A simdgroup covers the whole tile, for one slice of the outputs and a share of the channels. #}
const int slice = worker / 32 % {{ slices }}, sharer = worker / 32 / {{ slices }};
const int own_x = worker % {{ tile_width }}, own_y = worker % 32 / {{ tile_width }} * {{ own_rows }};

threadgroup float tile[{{ floats }}];
float sums[{{ own_rows }}][{{ own_outputs }}];
KILN_EACH(i, {{ own_rows }}) KILN_EACH(o, {{ own_outputs }}) sums[i][o] = 0.0f;

for (int tap = 0; tap < {{ depth.taps }}; ++tap) {
  const int inner_z = at_z + tap - low_z;
  if (uint(inner_z) >= uint(size_z)) continue;
  for (int first = 0; first < {{ in_channels }}; first += {{ chunk }}) {
    // Each element of the tile and its halo goes through the prologue once.
    const int channel = first + worker % {{ across }} * {{ lanes }};
    const int inner_c = metal::min(channel, {{ in_channels - lanes }});
    _Pragma("clang loop unroll_count(4)")
    for (int pixel = worker / {{ across }}; pixel < {{ pixels }}; pixel += {{ threads // across }}) {
      const int outer_y = top + pixel / {{ halo_width }} - low_y, outer_x = left + pixel % {{ halo_width }} - low_x;
      const int inner_y = metal::clamp(outer_y, 0, size_y - 1), inner_x = metal::clamp(outer_x, 0, size_x - 1);
      const bool inside = inner_y == outer_y && inner_x == outer_x && inner_c == channel;
      {{ gather }}
      KILN_EACH(e, {{ lanes }}) tile[pixel * {{ pitch }} + worker % {{ across }} * {{ lanes }} + e] = inside ? x[e] : 0.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int four = sharer; four < metal::min({{ chunk // 4 }}, {{ fours }} - first / 4); four += {{ sharers }}) {
      const int own_weights = ((job % {{ column_tiles }} * {{ slices }} + slice) * {{ depth.taps }} + tap) * {{ fours }} + first / 4 + four;
      {{ "KILN_UNROLL" if unrolls_width else '_Pragma("clang loop unroll_count(1)")' }}
      for (int dx = 0; dx < {{ width.taps }}; ++dx) {
        float under[{{ own_rows + height.taps - 1 }}][4];
        KILN_EACH(i, {{ own_rows + height.taps - 1 }}) KILN_EACH(c, 4) {
          under[i][c] = tile[((own_y + i) * {{ halo_width }} + own_x + dx) * {{ pitch }} + 4 * four + c];
        }
        KILN_EACH(dy, {{ height.taps }}) {
          float weight[{{ 4 * own_outputs }}];
          kiln_fetch(weight, {{ weights }} + ((own_weights * {{ width.taps }} + dx) * {{ height.taps }} + dy) * {{ 4 * own_outputs }});
          KILN_EACH(c, 4) KILN_EACH(i, {{ own_rows }}) KILN_EACH(o, {{ own_outputs }}) {
            sums[i][o] += under[i + dy][c] * weight[c * {{ own_outputs }} + o];
          }
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

const bool active = column < {{ outputs }} && thread_row < {{ cover.down }};
%% if unit
{{ reductions.start_run(cover, unit) }}
%% endif
{# The sums pass through `tile` in rounds, of so many rows each. #}
%% set round_rows = tile_height // rounds
_Pragma("clang loop unroll_count(1)")
for (int first_y = 0; first_y < {{ tile_height }}; first_y += {{ round_rows }}) {
  if (first_y > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  if (uint(own_y - first_y) < {{ round_rows }}u) {
    KILN_EACH(i, {{ own_rows }}) KILN_EACH(o, {{ own_outputs }}) {
      tile[(((own_y - first_y + i) * {{ tile_width }} + own_x) * {{ sharers }} + sharer) * {{ columns }} + slice * {{ own_outputs }} + o] = sums[i][o];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int pixel = thread_row; pixel < (active ? {{ round_rows * tile_width }} : 0); pixel += {{ cover.down }}) {
    const int at_y = top + first_y + pixel / {{ tile_width }}, at_x = left + pixel % {{ tile_width }};
    if (at_y >= results_y || at_x >= results_x) continue;
    float y[{{ cover.lanes }}];
    KILN_EACH(e, {{ cover.lanes }}) {
      y[e] = 0.0f;
      KILN_EACH(s, {{ sharers }}) y[e] += tile[(pixel * {{ sharers }} + s) * {{ columns }} + column - first_column + e];
    }
    {{ epilogue }}
    %% if unit
    {{ reductions.extend_run(cover, unit) | trim }}
    %% endif
  }
}
%% if unit
{{ reductions.start_moments(cover, unit) | trim }}
{{ reductions.end_run(cover, unit) | trim }}
threadgroup_barrier(mem_flags::mem_threadgroup);
{{ reductions.store_moments(partials, cover, unit, threads, "tile", phases, outputs, channels) | trim }}
%% endif
