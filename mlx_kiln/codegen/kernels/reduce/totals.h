%% set start = {"max": "-INFINITY", "min": "INFINITY", "prod": "1.0f"}.get(how, "0.0f")

// A statistic of some values: their sum, their product, or the extreme one. A NaN is passed on.
inline void kiln_clear(thread float (&statistic)[1]) { statistic[0] = {{ start }}; }

inline void kiln_include(thread float (&into)[1], float x) {
%% if how in ("max", "min")
  into[0] = x {{ ">" if how == "max" else "<" }} into[0] || metal::isnan(x) ? x : into[0];
%% else
  into[0] {{ "*=" if how == "prod" else "+=" }} x;
%% endif
}

inline void kiln_merge(thread float (&into)[1], const thread float (&other)[1]) { kiln_include(into, other[0]); }
