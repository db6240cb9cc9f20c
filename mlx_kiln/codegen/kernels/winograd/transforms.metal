{# Applies `function` to each run of `points` values in `tile` along one axis, from `count` runs. #}
%% macro along(function, element, count, lanes, points)
KILN_EACH(run, {{ count }}) KILN_EACH(e, {{ lanes }}) {
  float line[{{ points }}]; KILN_EACH(k, {{ points }}) line[k] = {{ element }}[e];
  {{ function }}(line);
  KILN_EACH(k, {{ points }}) {{ element }}[e] = line[k];
}
%% endmacro

%% macro put(lanes, to, values, type)
%% if lanes > 1
kiln_put({{ to }}, {{ values }});
%% else
*({{ to }}) = {{ type }}({{ values }}[0]);
%% endif
%% endmacro
