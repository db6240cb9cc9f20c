{# A team of threads has one row of the results, and the row of each reduction that leads to it. #}
{# Values are not kept from one loop to the next, but read again, from cache. #}
%% macro each_vector(loop, condition)
%% if loop.vectors <= 4 * team
KILN_EACH(own, {{ (loop.vectors + team - 1) // team }}) if ({{ condition }} && member + own * {{ team }} < {{ loop.vectors }}) {
  const int column = (member + own * {{ team }}) * {{ loop.lanes }};
%% else
_Pragma("clang loop unroll_count(4)")
for (int item = member; item < ({{ condition }} ? {{ loop.vectors }} : 0); item += {{ team }}) {
  const int column = item * {{ loop.lanes }};
%% endif
  {{ loop.code }}
  {{ caller() | trim }}
}
%% endmacro
const int worker = int(thread_position_in_threadgroup.x), member = worker % {{ team }};
const kiln_index place = kiln_index(threadgroup_position_in_grid.x) * {{ threads // team }} + worker / {{ team }};
const kiln_index own_row = metal::min(place, kiln_index(rows - 1));
%% for reduction in reductions
%% set total, combined = reduction.name ~ "[0]", reduction.combine.format

float {{ reduction.name }}[1] = { {{ reduction.start }} };
%% if team > 32
threadgroup float {{ reduction.name }}_parts[{{ threads // 32 }}];
%% endif
{
  {{ reduction.locate }}
  %% call each_vector(reduction.loop, "applies")
  KILN_EACH(e, {{ reduction.loop.lanes }}) {{ total }} = {{ combined(total, "x[e]") }};
  %% endcall
  for (int reach = 1; reach < {{ [team, 32] | min }}; reach *= 2) {
    {{ total }} = {{ combined(total, "metal::simd_shuffle_xor(%s, ushort(reach))" % total) }};
  }
  %% if team > 32
  if (worker % 32 == 0) {{ reduction.name }}_parts[worker / 32] = {{ total }};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  {{ total }} = {{ reduction.start }};
  KILN_EACH(part, {{ team // 32 }}) {{ total }} = {{ combined(total, "%s_parts[(worker - member) / 32 + part]" % reduction.name) }};
  %% endif
  %% if reduction.divisor
  {{ total }} = metal::precise::divide({{ total }}, {{ reduction.divisor | literal }});
  %% endif
}
{{ reduction.finish }}
%% endfor
%% for store in stores

%% call each_vector(store, "place < rows")
%% endcall
%% endfor
