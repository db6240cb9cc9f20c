{# Adds the mask's entry at `query` and `key` to a score. #}
%% macro add_mask(score, is_alive)
{{ read_mask }}
%% if half_mask
// In half, so low an entry would swamp the score, and any other term of the mask.
x[0] = float({{ types[half_mask] }}(x[0]));
const bool is_swamped = x[0] < {{ swamping | literal }} && metal::fabs({{ score }}) < {{ (-swamping) | literal }};
{{ score }} = is_swamped ? x[0] : {{ score }} + x[0];
%% else
{{ score }} += x[0];
%% endif
%% if zeroes_dead_rows
{{ is_alive }} = {{ is_alive }} || x[0] != -INFINITY;
%% endif
%% endmacro
