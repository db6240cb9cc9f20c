{# Leaves the products in `tile`, by Metal 4's tensor op on half operands that are staged there first. #}
%% set half = types[dtype]
threadgroup float tile[{{ tile.floats }}];
threadgroup {{ half }}* const staging = reinterpret_cast<threadgroup {{ half }}*>(tile);
using kiln_extents = metal::dextents<int32_t, 2>;
using kiln_operand = metal::tensor<threadgroup {{ half }}, kiln_extents, metal::tensor_inline>;
kiln_operand left(staging, kiln_extents({{ tile.depth }}, {{ tile.rows }}));
kiln_operand right(staging + {{ tile.rows * tile.depth }}, kiln_extents({{ tile.depth }}, {{ tile.columns }}));
constexpr auto tile_form = mpp::tensor_ops::matmul2d_descriptor({{ tile.rows }}, {{ tile.columns }}, {{ tile.depth }}, false, true, false, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
mpp::tensor_ops::matmul2d<tile_form, metal::execution_simdgroups<{{ threads // 32 }}>> multiplier;
auto sums = multiplier.get_destination_cooperative_tensor<kiln_operand, kiln_operand, float>();
KILN_UNROLL for (uint16_t slot = 0; slot < sums.get_capacity(); ++slot) {
  if (sums.is_valid_element(slot)) sums[slot] = 0.0f;
}

for (int done = 0; done < {{ own_depth }}; done += {{ tile.depth }}) {
  %% call(operand, row) stage()
  float staged[{{ tile.lanes }}]; KILN_EACH(e, {{ tile.lanes }}) staged[e] = 0.0f;
  {{ load(operand) | trim }}
  KILN_EACH(e, {{ tile.lanes }}) staging[({{ row }}) * {{ tile.depth }} + stage_lane + e] = {{ half }}(staged[e]);
  %% endcall
  threadgroup_barrier(mem_flags::mem_threadgroup);
  multiplier.run(left, right, sums);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
// Which thread holds which result differs from one GPU to the next.
KILN_UNROLL for (uint16_t slot = 0; slot < sums.get_capacity(); ++slot) {
  if (!sums.is_valid_element(slot)) continue;
  const auto place = sums.get_multidimensional_index(slot);
  tile[int(place[1]) * {{ tile.stride }} + int(place[0])] = sums[slot];
}
