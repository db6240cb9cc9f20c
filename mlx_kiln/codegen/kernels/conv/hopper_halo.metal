%% extends "hopper_jobs.metal"
%% import "hopper_pieces.metal" as pieces
%% import "reductions.metal" as reductions
{# A stage has `tile.depth` channels of each pixel of the tile and its halo, swizzled, and then the weights. #}
{# A warpgroup takes a row of 8 x 8 squares. A tap only moves the address at which it reads them. #}
%% set squares, lanes, run = tile.rows // 128, cover.lanes, 4 * cover.lanes
%% set across, halo_width = tile.depth // 8, 8 * squares + width.taps - 1
%% set pixels = (16 + height.taps - 1) * halo_width
%% set weight_pieces = height.taps * width.taps * tile.columns * across
%% set stage_bytes = 4 * tile.staging_floats // tile.stages
%% set image_bytes = stage_bytes - 16 * weight_pieces
%% set chunks = (in_channels + tile.depth - 1) // tile.depth
%% set steps, in_flight = depth.taps * chunks, 0
%% macro place(prefix, type)
const int block = job / {{ column_tiles }} % blocks;
{{ type }}{{ prefix }}image = job / {{ column_tiles }} / blocks, {{ prefix }}z = block / (tiles_down * tiles_across);
{{ type }}{{ prefix }}top = block / tiles_across % tiles_down * 16, {{ prefix }}left = block % tiles_across * {{ 8 * squares }};
%% endmacro
%% set own_sum, has_norm = pieces.own_sum("square", "run", lanes) | trim, norm is defined
%% macro each_pixel()
KILN_EACH(square, {{ squares }}) KILN_EACH(half_of_rows, 2) {
  const int at_y = own_top + worker / 32 * 2 + half_of_rows, at_x = own_left + 8 * square + worker % 32 / 4;
  const int column = first_column + worker % 4 * {{ lanes }};
  %% if is_ragged
  if (at_y >= results_y || at_x >= results_x || column >= {{ outputs }}) continue;
  %% endif
  {{ caller() | trim }}
}
%% endmacro

%% block start
int next_image = 0, next_z = 0, next_top = 0, next_left = 0;
%% endblock

%% block aim
{{ place("next_", "") | trim }}
%% endblock

%% block load
const device {{ types[dtype] }}* factors = {{ weights }} + kiln_index(loading_job % {{ column_tiles }} * {{ steps }} + loading_step) * {{ weight_pieces * 8 }};
KILN_EACH(i, {{ (weight_pieces + threads - 1) // threads }}) {
  const int piece = worker + i * {{ threads }};
  if (piece < {{ weight_pieces }}) kiln_copy(filled + {{ image_bytes }} + piece * 16, factors + piece * 8, true);
}
const int image = next_image, inner_z = next_z + loading_step / {{ chunks }} - low_z;
const int channel = loading_step % {{ chunks }} * {{ tile.depth }} + worker % {{ across }} * 8;
%% call(copy) pieces.by_alignment(gather.views)
KILN_EACH(i, {{ (across * pixels + threads - 1) // threads }}) {
  const int piece = worker + i * {{ threads }}, pixel = piece / {{ across }};
  if (pixel >= {{ pixels }}) break;
  const int inner_y = next_top + pixel / {{ halo_width }} - low_y, inner_x = next_left + pixel % {{ halo_width }} - low_x;
  const bool live = uint(inner_z) < uint(size_z) && uint(inner_y) < uint(size_y) && uint(inner_x) < uint(size_x){{ " && channel < %d" % in_channels if in_channels % tile.depth }};
  %% call pieces.fill(gather, "filled + (piece ^ (worker / 8 %% %d)) * 16" % across, copy, types[dtype])
  KILN_EACH(part, {{ gather.parts }}) {
    {{ gather.code }}
  }
  %% endcall
}
%% endcall
%% endblock

%% block multiply
const uint own_pixels = ready + warpgroup * {{ 8 * halo_width * across * 16 }};
kiln_begin_multiplies();
KILN_EACH(tap, {{ height.taps * width.taps }}) KILN_EACH(inner, {{ across // 2 }}) KILN_EACH(square, {{ squares }}) {
  const int pixel = tap / {{ width.taps }} * {{ halo_width }} + tap % {{ width.taps }} + 8 * square;
  kiln_multiply_16(sums[square], kiln_describe<{{ 16 * across }}>(own_pixels, pixel * {{ 16 * across }} + 32 * inner, {{ halo_width * across * 16 }}, 16),
                   kiln_describe<16>(ready, {{ image_bytes }} + (tap * {{ across }} + 2 * inner) * {{ tile.columns * 16 }}, 128, {{ tile.columns * 16 }}));
}
kiln_commit_multiplies();
%% endblock

%% block finish
{{ place("own_", "const int ") | trim }}
const int image = own_image, at_z = own_z;
%% if has_norm
float by_pixel[{{ squares }}][2] = {};
%% endif
KILN_EACH(run, {{ tile.columns // run }}) {
  const int first_column = job % {{ column_tiles }} * {{ tile.columns }} + run * {{ run }};
  %% if unit
  {{ reductions.start_run(cover, unit) | trim }}
  %% endif
  %% call each_pixel()
  float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = {{ own_sum }};
  {{ epilogue }}
  %% if unit
  {{ reductions.extend_run(cover, unit) | trim }}
  %% elif has_norm
  KILN_EACH(e, {{ lanes }}) {
    {{ own_sum }} = x[e];
    by_pixel[square][half_of_rows] += x[e] * x[e];
  }
  %% endif
  %% endcall
  %% if unit
  {{ reductions.start_moments(cover, unit) | trim }}
  {{ reductions.end_run(cover, unit) | trim }}
  // The stage that was read last is free until the next job's first step.
  threadgroup float* const scratch = tile + reading * {{ stage_bytes // 4 }};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  {{ reductions.store_moments(partials, cover, unit, threads, "scratch", phases, outputs, channels) | trim }}
  %% endif
}
%% if has_norm
// Four threads have all of a pixel's channels. Its sum of squares becomes its factor.
KILN_EACH(square, {{ squares }}) KILN_EACH(half_of_rows, 2) {
  float squares = by_pixel[square][half_of_rows];
  KILN_EACH(level, 2) squares += metal::simd_shuffle_xor(squares, ushort(1 << level));
  by_pixel[square][half_of_rows] = {{ reductions.row_factor(norm, eps, outputs) | trim }};
}
KILN_EACH(run, {{ tile.columns // run }}) {
  const int first_column = run * {{ run }};
  %% call each_pixel()
  const float factor[1] = { by_pixel[square][half_of_rows] };
  float x[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) x[e] = {{ own_sum }};
  {{ after_norm }}
  %% endcall
}
%% endif
%% endblock
