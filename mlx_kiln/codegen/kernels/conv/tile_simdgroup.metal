{# Leaves the products in `tile`. Operands are widened to float, the one form that Metal specifies. #}
%% set pitch = tile.depth + 4
%% set side_by_side = 2 if tile.columns > 32 else 1
%% set high = tile.rows * side_by_side * 32 // threads // 8
%% set wide = tile.columns // side_by_side // 8
{# A weight gradient stages each square block of its operands transposed. #}
%% macro by_position(row)
(({{ row }}) / {{ tile.depth }} * {{ tile.depth }} + inner) * {{ pitch }} + ({{ row }}) % {{ tile.depth -}}
%% endmacro
threadgroup float tile[{{ tile.floats }}];
const int part_row = worker / {{ 32 * side_by_side }} * {{ 8 * high }};
const int part_column = worker / 32 % {{ side_by_side }} * {{ 8 * wide }};
metal::simdgroup_matrix<float, 8, 8> sums[{{ high }}][{{ wide }}];
KILN_EACH(m, {{ high }}) KILN_EACH(n, {{ wide }}) sums[m][n] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

for (int done = 0; done < {{ own_depth }}; done += {{ tile.depth }}) {
  %% call(operand, row) stage()
  float staged[{{ tile.lanes }}]; KILN_EACH(e, {{ tile.lanes }}) staged[e] = 0.0f;
  {{ load(operand) | trim }}
  KILN_EACH(e, {{ tile.lanes }}) tile[({{ row }}) * {{ pitch }} + stage_lane + e] = staged[e];
  %% endcall
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int inner = 0; inner < {{ step_depth }}; inner += 8) {
    metal::simdgroup_matrix<float, 8, 8> left[{{ high }}], right[{{ wide }}];
    %% if by_positions is defined
    KILN_EACH(m, {{ high }}) metal::simdgroup_load(left[m], tile + {{ by_position("part_row + 8 * m") }}, {{ pitch }}, ulong2(0, 0), true);
    KILN_EACH(n, {{ wide }}) metal::simdgroup_load(right[n], tile + {{ by_position("%d + part_column + 8 * n" % tile.rows) }}, {{ pitch }});
    %% else
    KILN_EACH(m, {{ high }}) metal::simdgroup_load(left[m], tile + (part_row + 8 * m) * {{ pitch }} + inner, {{ pitch }});
    KILN_EACH(n, {{ wide }}) metal::simdgroup_load(right[n], tile + ({{ tile.rows }} + part_column + 8 * n) * {{ pitch }} + inner, {{ pitch }}, ulong2(0, 0), true);
    %% endif
    KILN_EACH(m, {{ high }}) KILN_EACH(n, {{ wide }}) metal::simdgroup_multiply_accumulate(sums[m][n], left[m], right[n], sums[m][n]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
KILN_EACH(m, {{ high }}) KILN_EACH(n, {{ wide }}) metal::simdgroup_store(sums[m][n], tile + (part_row + 8 * m) * {{ tile.stride }} + part_column + 8 * n, {{ tile.stride }});
