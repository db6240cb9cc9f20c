{# Each axis gives its taps' places and weights. A tap outside the image has the place -1. #}
%% set axes = range(coordinates | length)
%% macro fold(at)
%% if padding == "reflection"
if (span > 0.0f) {
  const float turns = metal::floor(metal::precise::divide({{ at }} + margin, 2.0f * span));
  {{ at }} = span - margin - metal::fabs({{ at }} + margin - 2.0f * span * turns - span);
}
%% endif
%% if padding != "zeros"
{{ at }} = {{ at }} <= 0.0f ? 0.0f : {{ at }} >= last ? last : {{ at }};
%% endif
%% endmacro
%% set work
const int image = int(row / positions);
const float margin = {{ margin | literal }};
%% for axis in axes
int at{{ axis }}[{{ taps }}];
float weight{{ axis }}[{{ taps }}];
{
  {{ coordinates[axis] }}
  const float last = float(last{{ axis }}), span = last + 2.0f * margin;
  float at = (unit[0] + 1.0f) * (0.5f * span) - margin;
  %% if mode != "cubic"
  {{ fold("at") | trim }}
  %% endif
  %% for tap in range(taps)
  {
    %% if mode == "nearest"
    const float place = metal::rint(at);
    weight{{ axis }}[0] = 1.0f;
    %% elif mode == "linear"
    const float place = metal::floor(at) + {{ tap }}.0f;
    weight{{ axis }}[{{ tap }}] = {{ "at - metal::floor(at)" if tap else "1.0f - (at - place)" }};
    %% else
    %% set a, b, c, d = cubics[tap] | map("literal")
    float place = metal::floor(at) - 1.0f + {{ tap }}.0f;
    const float gap = metal::fabs(at - place);
    weight{{ axis }}[{{ tap }}] = (({{ a }} * gap + {{ b }}) * gap + {{ c }}) * gap + {{ d }};
    {{ fold("place") | trim }}
    %% endif
    at{{ axis }}[{{ tap }}] = place >= 0.0f && place <= last ? int(place) : -1;
  }
  %% endfor
}
%% endfor

float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = 0.0f;
{% for axis in axes %}KILN_EACH(tap{{ axis }}, {{ taps }}) {% endfor %}{
  const float weight = {% for axis in axes %}{{ " * " if axis }}weight{{ axis }}[tap{{ axis }}]{% endfor %};
  if ({% for axis in axes %}{{ " && " if axis }}at{{ axis }}[tap{{ axis }}] >= 0{% endfor %}) {
    {{ gather }}
    KILN_EACH(e, {{ lanes }}) y[e] += weight * x[e];
  } else {
    KILN_EACH(e, {{ lanes }}) y[e] += weight * 0.0f;  // NaN, if the position is not finite
  }
}
{{ epilogue }}
%% endset
%% include "elementwise.metal"
