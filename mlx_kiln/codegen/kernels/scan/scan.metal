{# A threadgroup takes one direction of one sequence, and a thread all the gates of a few units. #}
%% macro each_unit()
KILN_EACH(r, {{ own }}) if (r * {{ threads }} + worker < {{ size }}) {
  const int unit = r * {{ threads }} + worker;
%% endmacro

{# Sums `source` times the unit's weights, for the gates from `first` up to `last`. #}
%% macro product(source, first, last)
float sums[{{ gates }}];
KILN_EACH(g, {{ gates }}) sums[g] = 0.0f;
for (int k = 0; k < {{ size }}; ++k) {
  const float seen = {{ source }};
  const kiln_index from = (kiln_index(way) * {{ size }} + k) * {{ gates * size }} + unit;
  %% for g in range(first, last)
  sums[{{ g }}] += seen * float({{ weight }}[from + {{ g * size }}]);
  %% endfor
}
%% endmacro

{% macro given(g) %}float({{ x }}[row + {{ g * size }} + unit]){% endmacro %}
{% macro own_vector(i) %}float({{ vectors }}[(way * {{ 3 if gates == 4 else 1 }} + {{ i }}) * {{ size }} + unit]){% endmacro %}

%% macro gate(name, function, total)
const float {{ name }}_sum = {{ total }};
%% if clip is none
const float {{ name }} = {{ activations[function].format(name ~ "_sum") }};
%% else
const float {{ name }}_clipped = kiln_minimum(kiln_maximum({{ name }}_sum, {{ (-clip) | literal }}), {{ clip | literal }});
const float {{ name }} = {{ activations[function].format(name ~ "_clipped") }};
%% endif
%% endmacro

%% macro lstm_gate(name, g, seen)
{{ gate(name, 0, given(g) ~ " + sums[%d]" % g ~ (" + " ~ own_vector(g) ~ " * " ~ seen if vectors else "")) | trim }}
%% endmacro

const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const int way = job / batch;
const int sequence = job % batch;
const kiln_index plane = kiln_index(batch) * {{ ways * size }};
const kiln_index home = kiln_index(job) * {{ size }};

// A step reads one half and writes the other, so one barrier separates it from the next.
threadgroup float hidden[{{ 2 * size }}];
%% if resets_first
threadgroup float recalled[{{ size }}];
float updates[{{ own }}];
%% elif gates == 4
float memory[{{ own }}];
%% endif
{{ each_unit() | trim }}
  hidden[unit] = float({{ state }}[state_row * plane + home + unit]);
  %% if gates == 4
  memory[r] = float({{ state }}[(state_row + 1) * plane + home + unit]);
  %% endif
}

for (int turn = 0; turn < turns; ++turn) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int now = turn % 2 * {{ size }};
  const int moment = {{ is_backward }} ? steps - 1 - first_turn - turn : first_turn + turn;
  const kiln_index token = kiln_index(moment) * batch + sequence;
  const kiln_index row = (token * {{ ways }} + way) * {{ gates * size }};
  const bool goes = {{ "float(%s[token]) > 0.0f" % running if running else "true" }};
  %% if resets_first
  {{ each_unit() | trim }}
    {{ product("hidden[now + k]", 0, 2) | trim }}
    {{ gate("update", 0, given(0) ~ " + sums[0]") | trim }}
    {{ gate("reset", 0, given(1) ~ " + sums[1]") | trim }}
    updates[r] = update;
    recalled[unit] = reset * hidden[now + unit];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  %% endif
  {{ each_unit() | trim }}
    const float before = hidden[now + unit];
    {{ (product("recalled[k]", 2, 3) if resets_first else product("hidden[now + k]", 0, gates)) | trim }}
    %% if gates == 1
    {{ gate("after", 0, given(0) ~ " + sums[0]") | trim }}
    %% elif resets_first
    {{ gate("fresh", 1, given(2) ~ " + sums[2]") | trim }}
    const float after = (1.0f - updates[r]) * fresh + updates[r] * before;
    %% elif gates == 3
    {{ gate("update", 0, given(0) ~ " + sums[0]") | trim }}
    {{ gate("reset", 0, given(1) ~ " + sums[1]") | trim }}
    {{ gate("fresh", 1, given(2) ~ " + reset * (sums[2] + " ~ own_vector(0) ~ ")") | trim }}
    const float after = (1.0f - update) * fresh + update * before;
    %% else
    {{ lstm_gate("admit", 0, "memory[r]") | trim }}
    {{ "const float keep = 1.0f - admit;" if is_coupled else lstm_gate("keep", 2, "memory[r]") | trim }}
    {{ gate("fresh", 1, given(3) ~ " + sums[3]") | trim }}
    const float kept = keep * memory[r] + admit * fresh;
    {{ lstm_gate("show", 1, "kept") | trim }}
    const float after = show * ({{ activations[2].format("kept") }});
    memory[r] = goes ? kept : memory[r];
    %% endif
    hidden[{{ size }} - now + unit] = goes ? after : before;
    {{ y }}[turn * plane + home + unit] = goes ? after : 0.0f;
  }
}

{{ each_unit() | trim }}
  {{ y }}[turns * plane + home + unit] = hidden[turns % 2 * {{ size }} + unit];
  %% if gates == 4
  {{ y }}[(turns + 1) * plane + home + unit] = memory[r];
  %% endif
}
