{# Product k is tap k % taps of channel k / taps. A vector's lanes are channels, so `taps` apart. #}
%% macro stage(tile, width, load)
for (int slot = worker / {{ width }}; slot < {{ depth // lanes }} && done + slot < {{ products }}; slot += {{ threads // width }}) {
  const int c = (done + slot) / {{ taps }};
  const int tap = (done + slot) % {{ taps }};
  float staged[{{ lanes }}]; KILN_EACH(e, {{ lanes }}) staged[e] = 0.0f;
  {{ load }}
  KILN_EACH(e, {{ lanes }}) {{ tile }}[(slot + e * {{ taps }}) * {{ width }} + worker % {{ width }}] = float16_t(staged[e]);
}
%% endmacro
{# A product of two halves is exact in float, so fma rounds just as a separate addition does. #}
%% macro accumulate(slot, part)
float a[{{ own }}]; KILN_EACH(m, {{ own }}) a[m] = float(left[({{ slot }}) * {{ tile_rows }} + own_row + m]);
float b[{{ own }}]; KILN_EACH(n, {{ own }}) b[n] = float(right[({{ slot }}) * {{ columns }} + own_column + n]);
KILN_EACH(m, {{ own }}) KILN_EACH(n, {{ own }}) sums[{{ part }}][m][n] = metal::fma(a[m], b[n], sums[{{ part }}][m][n]);
%% endmacro
threadgroup float16_t left[{{ depth * tile_rows }}];
threadgroup float16_t right[{{ depth * columns }}];
const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
const int first_column = job % {{ tiles }} * {{ columns }};
const int group = job / {{ tiles }} % {{ groups }};
const int block = job / {{ tiles * groups }};
const kiln_index first_row = kiln_index(block) * {{ tile_rows }};
const int rows = block == last_block ? last_rows : {{ tile_rows }};
const int own_row = worker / {{ columns // own }} * {{ own }};
const int own_column = worker % {{ columns // own }} * {{ own }};

float sums[4][{{ own }}][{{ own }}];
KILN_EACH(part, 4) KILN_EACH(m, {{ own }}) KILN_EACH(n, {{ own }}) sums[part][m][n] = 0.0f;
for (int done = 0; done < {{ products }}; done += {{ depth }}) {
  // Rows and columns past the end repeat the last one, and are not stored.
  const kiln_index row = first_row + metal::min(worker % {{ tile_rows }}, rows - 1);
  const int o = group * {{ outputs }} + metal::min(first_column + worker % {{ columns }}, {{ outputs - 1 }});
  {{ stage("left", tile_rows, gather) | trim }}
  {{ stage("right", columns, weights) | trim }}
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int count = metal::min({{ depth }}, {{ products }} - done);
  int slot = 0;
  for (; slot + 4 <= count; slot += 4) KILN_EACH(part, 4) {
    {{ accumulate("slot + part", "part") | trim }}
  }
  %% if products % 4
  for (; slot < count; ++slot) {
    {{ accumulate("slot", 0) | trim }}
  }
  %% endif
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

KILN_EACH(m, {{ own }}) KILN_EACH(part, {{ own // out_lanes }}) {
  const int n = part * {{ out_lanes }};
  if (own_row + m >= rows || first_column + own_column + n >= {{ outputs }}) continue;
  const kiln_index row = first_row + own_row + m;
  const int column = group * {{ outputs }} + first_column + own_column + n;
  float y[{{ out_lanes }}];
  KILN_EACH(e, {{ out_lanes }}) y[e] = ((sums[0][m][n + e] + sums[1][m][n + e]) + sums[2][m][n + e]) + sums[3][m][n + e];
  {{ epilogue }}
}
