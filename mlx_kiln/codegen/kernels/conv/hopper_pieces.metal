{# Stages one piece of 16 bytes: by a copy if the operand allows it, and else by `caller()` through registers. #}
%% macro fill(operand, piece, copy, type)
%% if operand.is_copied
{# Padding keeps a valid address. With a null one, a warp that was all padding sometimes faulted. #}
const device {{ type }}* source = reinterpret_cast<const device {{ type }}*>(out0);
bool found = false;
{{ operand.code }}
{{ copy }}({{ piece }}, source, found);
%% else
float staged[8]; KILN_EACH(e, 8) staged[e] = 0.0f;
{{ caller() | trim }}
kiln_stage<{{ type }}>({{ piece }}, staged);
%% endif
%% endmacro

{# Calls `caller` with the function that can copy from these buffers, which may start anywhere. #}
%% macro by_alignment(views)
%% if views
if ((ulong({{ views | join(") | ulong(") }})) % 16 == 0) {
  {{ caller("kiln_copy") | trim }}
} else {
  {{ caller("kiln_copy_packed") | trim }}
}
%% else
{{ caller("kiln_copy") | trim }}
%% endif
%% endmacro

{# One step of a matrix tile. A staged row is 128 bytes, whose pieces are permuted by its low three bits. #}
%% macro fill_rows(stage, load, views, start, type)
%% call(copy) by_alignment(views)
%% call(operand, row) stage()
%% call fill(operand, "%s + (%s) * 128" % (start, row), copy, type)
{{ load(operand) | trim }}
%% endcall
%% endcall
%% endcall
%% endmacro

{# Lane `e` of a thread's sums, in the `run` of columns that four threads share, for one half of its rows. #}
{# The outputs were staged in such an order that the lanes are neighbours. #}
%% macro own_sum(part, run, lanes)
%% set own = "((%s) * %d + e)" % (run, lanes)
sums[{{ part }}][{{ own }} / 2 * 4 + 2 * half_of_rows + {{ own }} % 2]
%% endmacro
