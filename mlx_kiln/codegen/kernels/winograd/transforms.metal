{# Applies `function` to each run of six values in `tile` along one axis, from `count` runs. #}
%% macro along(function, element, count, lanes)
KILN_EACH(run, {{ count }}) KILN_EACH(e, {{ lanes }}) {
  float line[6]; KILN_EACH(k, 6) line[k] = {{ element }}[e];
  {{ function }}(line);
  KILN_EACH(k, 6) {{ element }}[e] = line[k];
}
%% endmacro

%% macro put(lanes, to, values, type)
%% if lanes > 1
kiln_put({{ to }}, {{ values }});
%% else
*({{ to }}) = {{ type }}({{ values }}[0]);
%% endif
%% endmacro
