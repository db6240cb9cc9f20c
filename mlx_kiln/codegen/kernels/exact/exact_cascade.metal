%% set fan = 2 ** levels
%% macro load(entry)
const kiln_index place = 2 * ((({{ entry }}) * {{ cpu_lanes }} + lane) * segments + segment);
const KilnMoments loaded = kiln_moments(2 * kiln_vectors_in(({{ entry }}) * span, span, vectors), {{ below }}[place], {{ below }}[place + 1]);
%% endmacro
%% include "exact_run.metal"

const int live = metal::min({{ fan }}, runs - int(run) * {{ fan }});
KilnMoments nodes[{{ fan }}];
KILN_EACH(i, {{ fan }}) {
  {{ load("run * %d + metal::min(i, live)" % fan) | trim }}
  nodes[i] = loaded;
}
{{ load("kiln_index(runs)") | trim }}
KilnMoments leftovers = loaded;
%% for rise in range(levels)
%% set gap = 2 ** rise
KILN_EACH(pair, {{ fan // gap // 2 }}) {
  const int i = pair * {{ 2 * gap }};
  if (i + {{ 2 * gap }} <= live) nodes[i] = kiln_merged(nodes[i], nodes[i + {{ gap }}]);
  else if (i + {{ gap }} <= live) leftovers = kiln_merged(leftovers, nodes[i]);
}
%% endfor
{{ moments }}[2 * item] = live == {{ fan }} ? nodes[0].mean : leftovers.mean;
{{ moments }}[2 * item + 1] = live == {{ fan }} ? nodes[0].squares : leftovers.squares;
