%% import "masking.metal" as masking with context
const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const int head = job / blocks % heads, window = job / blocks / heads;
const int key_head = head / sharers;
// The threads of a team share a query, and take its vectors in turn.
const int first_query = job % blocks * {{ own * teams }} + worker / {{ team }};
const int first_column = worker % {{ team }} * {{ lanes }};
%% set own_depth, own_width = depth // team, width // team
%% macro column_of(index)
first_column + {{ index }} / {{ lanes }} * {{ team * lanes }} + {{ index }} % {{ lanes }}
%% endmacro

// Queries past the end repeat the last one, and are not stored.
float q[{{ own }}][{{ own_depth }}], sums[{{ own }}][{{ own_width }}], top[{{ own }}], total[{{ own }}];
%% if zeroes_dead_rows
bool is_alive[{{ own }}];
%% endif
KILN_EACH(i, {{ own }}) {
  const int query = metal::min(first_query + i * {{ teams }}, queries - 1);
  KILN_EACH(part, {{ own_depth // lanes }}) {
    const int column = first_column + part * {{ team * lanes }};
    {{ read_query }}
    KILN_EACH(e, {{ lanes }}) q[i][part * {{ lanes }} + e] = x[e] * {{ scale | literal }};
  }
  KILN_EACH(c, {{ own_width }}) sums[i][c] = 0.0f;
  // A finite start, so that a run of -INFINITY adds nothing instead of making a NaN.
  top[i] = -3.402823466e38f;
  total[i] = 0.0f;
  %% if zeroes_dead_rows
  is_alive[i] = false;
  %% endif
}

threadgroup float staged_keys[{{ chunk * depth }}];
threadgroup float staged_values[{{ chunk * width }}];
for (int first_key = 0; first_key < keys; first_key += {{ chunk }}) {
  %% for staged, size, read in (("staged_keys", depth, read_key), ("staged_values", width, read_value))
  for (int item = worker; item < {{ chunk * size // lanes }}; item += {{ threads }}) {
    const int wanted = first_key + item / {{ size // lanes }}, column = item % {{ size // lanes }} * {{ lanes }};
    const int key = metal::min(wanted, keys - 1);
    {{ read }}
    KILN_EACH(e, {{ lanes }}) {{ staged }}[item * {{ lanes }} + e] = wanted == key ? x[e] : 0.0f;
  }
  %% endfor
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // A softmax that is brought up to date for every few keys.
  _Pragma("clang loop unroll_count(1)")
  for (int first = 0; first < metal::min({{ chunk }}, keys - first_key); first += {{ run }}) {
    float scores[{{ own }}][{{ run }}];
    KILN_EACH(i, {{ own }}) KILN_EACH(j, {{ run }}) scores[i][j] = 0.0f;
    KILN_EACH(j, {{ run }}) KILN_EACH(c, {{ own_depth }}) {
      const float shared_key = staged_keys[(first + j) * {{ depth }} + {{ column_of("c") | trim }}];
      KILN_EACH(i, {{ own }}) scores[i][j] += q[i][c] * shared_key;
    }
    %% if team > 1
    KILN_EACH(level, {{ team.bit_length() - 1 }}) KILN_EACH(i, {{ own }}) KILN_EACH(j, {{ run }}) {
      scores[i][j] += metal::simd_shuffle_xor(scores[i][j], ushort(1 << level));
    }
    %% endif
    KILN_EACH(i, {{ own }}) {
      float highest = top[i];
      KILN_EACH(j, {{ run }}) {
        %% if read_mask
        const int query = metal::min(first_query + i * {{ teams }}, queries - 1);
        const int key = metal::min(first_key + first + j, keys - 1);
        {{ masking.add_mask("scores[i][j]", "is_alive[i]") | trim }}
        %% endif
        scores[i][j] = first_key + first + j < keys ? scores[i][j] : -INFINITY;
        highest = metal::fmax(highest, scores[i][j]);
      }
      const float decay = metal::fast::exp(top[i] - highest);
      top[i] = highest;
      total[i] *= decay;
      KILN_EACH(c, {{ own_width }}) sums[i][c] *= decay;
      KILN_EACH(j, {{ run }}) {
        scores[i][j] = metal::fast::exp(scores[i][j] - highest);
        total[i] += scores[i][j];
      }
    }
    KILN_EACH(j, {{ run }}) KILN_EACH(c, {{ own_width }}) {
      const float shared_value = staged_values[(first + j) * {{ width }} + {{ column_of("c") | trim }}];
      KILN_EACH(i, {{ own }}) sums[i][c] += scores[i][j] * shared_value;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

KILN_EACH(i, {{ own }}) if (first_query + i * {{ teams }} < queries) {
  const int query = first_query + i * {{ teams }};
  const float factor = metal::precise::divide(1.0f, total[i]);
  KILN_EACH(part, {{ own_width // lanes }}) {
    const int column = first_column + part * {{ team * lanes }};
    float y[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) y[e] = {{ "!is_alive[i] ? 0.0f : " if zeroes_dead_rows }}sums[i][part * {{ lanes }} + e] * factor;
    {{ epilogue }}
  }
}
