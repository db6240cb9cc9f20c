%% import "reductions.metal" as reductions
%% import "transforms.metal" as transforms
%% set lanes, pixels, has_norm = cover.lanes, height.tile * width.tile, norm is defined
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

%% macro fetch(to, buffer)
%% if is_vector
kiln_fetch({{ to }}, {{ buffer }} + at);
%% else
KILN_EACH(e, {{ lanes }}) {{ to }}[e] = float({{ buffer }}[at + e]);
%% endif
%% endmacro
{# A whole tile has no branch between its pixels, so their loads and sums overlap. #}
%% macro each_pixel()
%% for is_whole in (true, false)
{{ "if (top + %d <= results_y && left + %d <= results_x) {" % (height.tile, width.tile) if is_whole else "} else {" }}
  KILN_EACH(i, {{ height.tile }}) KILN_EACH(j, {{ width.tile }}) {
    const int at_y = top + i, at_x = left + j;
    %% if not is_whole
    if (at_y >= results_y || at_x >= results_x) continue;
    %% endif
    {{ caller() | trim }}
  }
%% endfor
}
%% endmacro
%% macro normalise()
%% set factors = pixels * (threads + 1)
// Each pixel's squares are added up by one thread, which hands its factor to the tile's others.
KILN_EACH(p, {{ pixels }}) {
  float squares = 0.0f;
  KILN_EACH(e, {{ lanes }}) squares += tile[p / {{ width.tile }}][p % {{ width.tile }}][e] * tile[p / {{ width.tile }}][p % {{ width.tile }}][e];
  exchange[p * {{ threads + 1 }} + worker] = squares;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
for (int p = worker; p < {{ pixels * cover.down }}; p += {{ threads }}) {
  const int first = p % {{ pixels }} * {{ threads + 1 }} + p / {{ pixels }} * {{ cover.across }};
  float squares = 0.0f;
  _Pragma("clang loop unroll_count(16)")
  for (int k = 0; k < {{ cover.across }}; ++k) squares += exchange[first + k];
  exchange[{{ factors }} + p] = {{ reductions.row_factor(norm, eps, outputs) | trim }};
}
threadgroup_barrier(mem_flags::mem_threadgroup);
%% call each_pixel()
const float factor[1] = { exchange[{{ factors }} + thread_row * {{ pixels }} + i * {{ width.tile }} + j] };
float x[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) x[e] = tile[i][j][e];
{{ after_norm }}
%% endcall
%% endmacro
%% if has_norm or depth.points > 1
threadgroup float exchange[{{ [2 * depth.tile * lanes * threads * (depth.points > 1), pixels * (threads + 1 + cover.down) * has_norm] | max }}];
%% endif
{# A piece is one plane of one tile. A thread with none goes along if it has barriers to reach. #}
for (int turn = 0; turn < steps; ++turn) {
  const int r = turn * {{ cover.down }} + thread_row;
  bool is_live = r < block_pieces;
  %% if not (has_norm or depth.points > 1)
  if (!is_live) break;
  %% endif
  const int piece = is_live ? first_piece + r : 0;
  float tile[{{ height.points }}][{{ width.points }}][{{ lanes }}];
%% if depth.points > 1
%% set planar, rounds = height.points * width.points, height.points * width.points // depth.tile
%% set slot = "tile[(n * %d + k) / %d][(n * %d + k) %% %d]" % (depth.tile, width.points, depth.tile, width.points)
  // The threads of a tile's planes share out its points, take them back through the depth, and swap.
  const int own_plane = thread_row % {{ depth.tile }}, first_plane_worker = worker - own_plane * {{ cover.across }};
  const int cube = piece / {{ depth.tile }}, row = image * tiles * planes + cube;
  const int place = cube / planes, at_z = cube % planes * {{ depth.tile }} + own_plane;
  KILN_EACH(n, {{ rounds }}) {
    float deep[{{ depth.points }}][{{ lanes }}];
    %% for k in range(depth.points)
    {
      const int point = {{ k * planar if products | length == 1 else 0 }} + n * {{ depth.tile }} + own_plane;
      const kiln_index at = (kiln_index(point) * rows + row) * {{ outputs }} + (is_live ? column : 0);
      {{ fetch("deep[%d]" % k, products[k % products | length]) | trim }}
    }
    %% endfor
    {{ transforms.along("kiln_from_points<%d>" % depth.tile, "deep[k]", 1, lanes, depth.points) | trim }}
    KILN_EACH(k, {{ depth.tile }}) KILN_EACH(e, {{ lanes }}) {{ slot }}[e] = deep[k][e];
  }
  if (turn > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  KILN_EACH(n, {{ rounds }}) {
    KILN_EACH(k, {{ depth.tile }}) KILN_EACH(e, {{ lanes }}) {
      exchange[((n % 2 * {{ depth.tile }} + k) * {{ lanes }} + e) * {{ threads }} + worker] = {{ slot }}[e];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    KILN_EACH(k, {{ depth.tile }}) KILN_EACH(e, {{ lanes }}) {
      const int giver = is_live ? first_plane_worker + k * {{ cover.across }} : worker;
      {{ slot }}[e] = exchange[((n % 2 * {{ depth.tile }} + own_plane) * {{ lanes }} + e) * {{ threads }} + giver];
    }
  }
  is_live = is_live && at_z < results_z;
  %% if has_norm
  threadgroup_barrier(mem_flags::mem_threadgroup);
  %% else
  if (!is_live) continue;
  %% endif
%% else
  %% if is_volume
  const int place = piece / results_z, at_z = piece % results_z;
  const int row = (image * tiles + place) * planes + at_z;
  %% else
  const int place = piece, row = image * tiles + place;
  %% endif
  %% if has_ways
  const int chunk = row / period / way_rows;
  const kiln_index stored_row = kiln_index(chunk) * {{ height.points * width.points }} * rows + row % period * way_rows + row / period % way_rows;
  %% endif
  KILN_EACH(i, {{ height.points }}) KILN_EACH(j, {{ width.points }}) {
    const kiln_index at = (kiln_index(i * {{ width.points }} + j) * rows + {{ "stored_row" if has_ways else "row" }}) * {{ outputs }} + column;
    {{ fetch("tile[i][j]", products[0]) | trim }}
  }
%% endif
  const int top = is_live ? place / tiles_across * {{ height.tile }} : results_y, left = place % tiles_across * {{ width.tile }};
  %% if ranges
  float range = {{ row_ranges }}[row];
  %% if depth.summed_taps > 1
  // The product added up several planes. If their ranges differ, which is rare, it is made again.
  // A plane of zeros has no range, and agrees with any.
  bool agree = true;
  KILN_EACH(tap, {{ depth.taps - 1 }}) {
    const float next = {{ row_ranges }}[row + 1 + tap];
    agree = agree && (next == range || next == 0.0f || range == 0.0f);
    range = metal::fmax(range, next);
  }
  for (int point = 0; !agree && point < {{ height.points * width.points }}; ++point) {
    const kiln_index first_value = (kiln_index(point) * point_rows + row) * {{ inputs }};
    const kiln_index first_weight = kiln_index(point) * {{ depth.taps * inputs * outputs }};
    float sum[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) sum[e] = 0.0f;
    _Pragma("clang loop unroll_count(2)")
    for (int k = 0; k < {{ depth.taps * inputs }}; ++k) {
      const float share = {{ row_ranges }}[row + k / {{ inputs }}] * kiln_inverse(range);
      const float x = share * float({{ points }}[first_value + k]);
      KILN_EACH(e, {{ lanes }}) sum[e] += x * float({{ weights }}[first_weight + k * term_step + (column + e) * output_step]);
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
  {{ transforms.along("kiln_from_points<%d>" % width.tile, "tile[run][k]", height.points, lanes, width.points) | trim }}
  %% endif
  %% if height.points > 1
  {{ transforms.along("kiln_from_points<%d>" % height.tile, "tile[k][run]", width.tile, lanes, height.points) | trim }}
  %% endif

  %% if unit
  {{ reductions.start_run(cover, unit) | trim }}
  %% endif
  %% call each_pixel()
  float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = tile[i][j][e]{{ " * grow[e]" if ranges }};
  {{ epilogue }}
  %% if has_norm
  KILN_EACH(e, {{ lanes }}) tile[i][j][e] = x[e];
  %% elif unit
  {{ reductions.extend_run(cover, unit) | trim }}
  %% endif
  %% endcall
  %% if unit
  {{ reductions.end_run(cover, unit) | trim }}
  %% endif
  %% if has_norm
  {{ normalise() | trim }}
  %% endif
}
%% if unit

threadgroup float scratch[{{ 3 * threads * lanes // unit }}];
{{ reductions.store_moments(partials, cover, unit, threads, "scratch", phases, outputs, channels) | trim }}
%% endif
