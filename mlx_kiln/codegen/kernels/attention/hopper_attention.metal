{# A warp takes 16 queries. A thread has two of them, and two neighbours in every eight keys or channels. #}
%% import "masking.metal" as masking with context
%% macro stage(start, count, size, name, first, total, read)
KILN_EACH(turn, {{ count * size // 8 // threads }}) {
  const int item = worker + turn * {{ threads }};
  const int wanted = {{ first }} + item / {{ size // 8 }}, {{ name }} = metal::min(wanted, {{ total }} - 1);
  float staged[8];
  KILN_EACH(part, {{ 8 // lanes }}) {
    const int column = item % {{ size // 8 }} * 8 + part * {{ lanes }};
    {{ read }}
    KILN_EACH(e, {{ lanes }}) staged[part * {{ lanes }} + e] = wanted == {{ name }} ? x[e] : 0.0f;
  }
  kiln_stage<{{ types[dtype] }}>({{ start }} + item / {{ size // 8 }} * {{ 2 * size + 16 }} + item % {{ size // 8 }} * 16, staged);
}
%% endmacro
{# The piece that a thread names, of the 16 x 16 block at this row and this 16 of the columns. #}
%% macro piece(start, size, row, sixteen)
{{ start }} + ({{ row }} + worker % 16) * {{ 2 * size + 16 }} + {{ sixteen }} * 32 + worker % 32 / 16 * 16
%% endmacro
const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const int head = job / blocks % heads, window = job / blocks / heads;
const int key_head = head / sharers;
const int first_query = job % blocks * {{ threads // 2 }}, own_query = first_query + worker / 32 * 16 + worker % 32 / 4;
float* const tile = kiln_shared_memory();
const uint staged_keys = kiln_shared_address(tile), staged_values = staged_keys + {{ chunk * (2 * depth + 16) }};

{{ stage("staged_keys", threads // 2, depth, "query", "first_query", "queries", read_query) | trim }}
threadgroup_barrier(mem_flags::mem_threadgroup);
uint q[{{ depth // 16 }}][4];
KILN_EACH(c, {{ depth // 16 }}) kiln_hold(q[c], {{ piece("staged_keys", depth, "worker / 32 * 16", "c") | trim }});
// A finite start, so that a run of -INFINITY adds nothing instead of making a NaN.
float sums[{{ width // 8 }}][4] = {}, top[2] = { -3.402823466e38f, -3.402823466e38f }, total[2] = {};
%% if zeroes_dead_rows
bool is_alive[2] = {};
%% endif

for (int first_key = 0; first_key < keys; first_key += {{ chunk }}) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  {{ stage("staged_keys", chunk, depth, "key", "first_key", "keys", read_key) | trim }}
  {{ stage("staged_values", chunk, width, "key", "first_key", "keys", read_value) | trim }}
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // A softmax that is brought up to date for every 32 keys.
  _Pragma("clang loop unroll_count(1)")
  for (int first = 0; first < metal::min({{ chunk }}, keys - first_key); first += 32) {
    float scores[4][4] = {};
    uint held[4];
    KILN_EACH(j, 2) KILN_EACH(c, {{ depth // 16 }}) {
      kiln_hold(held, {{ piece("staged_keys", depth, "first + 16 * j", "c") | trim }});
      KILN_EACH(n, 2) kiln_warp_multiply(scores[2 * j + n], q[c], held[n], held[n + 2]);
    }
    KILN_EACH(i, 2) {
      float highest = top[i];
      KILN_EACH(j, 4) KILN_EACH(side, 2) {
        const int wanted = first_key + first + 8 * j + worker % 4 * 2 + side;
        float score = scores[j][2 * i + side] * {{ scale | literal }};
        %% if read_mask
        const int query = metal::min(own_query + 8 * i, queries - 1), key = metal::min(wanted, keys - 1);
        {{ masking.add_mask("score", "is_alive[i]") | trim }}
        %% endif
        scores[j][2 * i + side] = wanted < keys ? score : -INFINITY;
        highest = metal::fmax(highest, scores[j][2 * i + side]);
      }
      KILN_EACH(level, 2) highest = metal::fmax(highest, metal::simd_shuffle_xor(highest, ushort(1 << level)));
      const float decay = metal::fast::exp(top[i] - highest);
      top[i] = highest;
      total[i] *= decay;
      KILN_EACH(c, {{ width // 8 }}) KILN_EACH(side, 2) sums[c][2 * i + side] *= decay;
      KILN_EACH(j, 4) KILN_EACH(side, 2) {
        scores[j][2 * i + side] = metal::fast::exp(scores[j][2 * i + side] - highest);
        total[i] += scores[j][2 * i + side];
      }
    }
    KILN_EACH(j, 2) {
      uint shares[4];
      KILN_EACH(n, 4) shares[n] = kiln_pair(scores[2 * j + n / 2][n % 2 * 2], scores[2 * j + n / 2][n % 2 * 2 + 1]);
      KILN_EACH(c, {{ width // 16 }}) {
        kiln_hold_transposed(held, {{ piece("staged_values", width, "first + 16 * j", "c") | trim }});
        KILN_EACH(n, 2) kiln_warp_multiply(sums[2 * c + n], shares, held[2 * n], held[2 * n + 1]);
      }
    }
  }
}

KILN_EACH(i, 2) {
  KILN_EACH(level, 2) total[i] += metal::simd_shuffle_xor(total[i], ushort(1 << level));
  %% if zeroes_dead_rows
  KILN_EACH(level, 2) is_alive[i] = metal::simd_shuffle_xor(int(is_alive[i]), ushort(1 << level)) || is_alive[i];
  %% endif
  const int query = own_query + 8 * i;
  const float factor = metal::precise::divide(1.0f, total[i]);
  if (query < queries) KILN_EACH(c, {{ width // 8 }}) KILN_EACH(part, {{ 2 // own_lanes }}) {
    const int column = 8 * c + worker % 4 * 2 + part;
    float y[{{ own_lanes }}]; KILN_EACH(e, {{ own_lanes }}) y[e] = {{ "!is_alive[i] ? 0.0f : " if zeroes_dead_rows }}sums[c][2 * i + part + e] * factor;
    {{ epilogue }}
  }
}
