%% set work
float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = {{ "-INFINITY" if how == "max" else "0.0f" }};
float total = 0.0f;
%% if bounds
const float weight[1] = {1.0f};
for (int entry = {{ bounds }}[row]; entry < {{ bounds }}[row + 1]; ++entry) {
  const int source = {{ table }}[entry];
%% else
for (int tap = 0; tap < {{ taps }}; ++tap) {
  const int source = {{ table }}[row * {{ taps }} + tap];
  if (source < 0) continue;
%% endif
  {{ read }}
  KILN_EACH(e, {{ lanes }}) y[e] = {{ "kiln_maximum(y[e], x[e])" if how == "max" else "y[e] + weight[0] * x[e]" }};
  total += weight[0];
}
%% if how == "mean"
if (total > 0.0f) KILN_EACH(e, {{ lanes }}) y[e] = metal::precise::divide(y[e], total);
%% endif
{{ epilogue }}
%% endset
%% include "elementwise.metal"
