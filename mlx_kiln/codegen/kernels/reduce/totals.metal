%% import "reductions.metal" as reductions
{# A column of threads takes one vector of channels, in one block of one image's rows. #}
%% macro place(cover, columns)
const int worker = int(thread_position_in_threadgroup.x);
const kiln_index item = kiln_index(threadgroup_position_in_grid.x) * {{ cover.across }} + worker % {{ cover.across }};
const kiln_index series = item / {{ columns }}, image = series / blocks;
const int block = int(series - image * blocks);
const int column = int(item % {{ columns }}) * {{ cover.lanes }};
const int thread_row = worker / {{ cover.across }};
%% endmacro

%% macro start(lanes)
float totals[{{ lanes }}][1];
KILN_EACH(e, {{ lanes }}) kiln_clear(totals[e]);
%% endmacro

%% macro observe(lanes)
KILN_EACH(e, {{ lanes }}) kiln_include(totals[e], x[e]);
%% endmacro

{# Merges down each column of threads. Its first thread then has the result in `y`, for the caller. #}
%% macro finish(cover, threads)
%% if cover.down > 1
threadgroup float scratch[{{ threads * cover.lanes }}];
{{ reductions.merge_columns(cover, 1, threads, "scratch", "totals", 1) | trim }}
%% endif
if (image < images && thread_row == 0) {
  float y[{{ cover.lanes }}]; KILN_EACH(e, {{ cover.lanes }}) y[e] = totals[e][0];
  const kiln_index row = series;
  {{ caller() | trim }}
}
%% endmacro
