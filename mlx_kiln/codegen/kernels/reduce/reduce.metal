%% import "totals.metal" as totals
{{ totals.place(cover, columns) }}
const int first_row = block * steps * {{ cover.down }};
const int block_rows = image < images ? metal::min(steps * {{ cover.down }}, rows - first_row) : 0;

{{ totals.start(cover.lanes) }}
_Pragma("clang loop unroll_count(4)")
for (int r = thread_row; r < block_rows; r += {{ cover.down }}) {
  const kiln_index row = image * rows + first_row + r;
  {{ prologue }}
  {{ totals.observe(cover.lanes) | trim }}
}

%% call totals.finish(cover, threads)
%% if count is not none
KILN_EACH(e, {{ cover.lanes }}) y[e] = metal::precise::divide(y[e], float({{ count }}));
%% endif
{{ epilogue }}
%% endcall
