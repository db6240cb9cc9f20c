%% include "item.metal"
%% set columns = groups * width // lanes
const kiln_index first_row = item / {{ columns }} * {{ rows }};
const int column = int(item % {{ columns }}) * {{ lanes }};

{{ affine }}
KILN_EACH(e, {{ lanes }}) {
  const kiln_index segment = first_row / positions * {{ groups }} + (column + e) / {{ width }};
  gain[e] = {{ statistics }}[2 * segment + 1] * gain[e];
  shift[e] = metal::fma(-gain[e], {{ statistics }}[2 * segment], shift[e]);
}
KILN_EACH(r, {{ rows }}) {
  const kiln_index row = first_row + r;
  {{ operand }}
  float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = {{ "metal::fma(gain[e], x[e], shift[e])" if contracted else "gain[e] * x[e] + shift[e]" }};
  {{ epilogue }}
}
