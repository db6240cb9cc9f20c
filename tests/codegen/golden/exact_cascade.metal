  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int segments = kiln_sizes[2];
  const int positions = kiln_sizes[3];
  const int runs = kiln_sizes[4];
  const int span = kiln_sizes[5];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const int segment = int(item % segments);
  const int lane = int(item / segments % 4);
  const kiln_index run = item / segments / 4;
  const kiln_index vectors = kiln_index(positions) * 4 / 8;
  const int live = metal::min(16, runs - int(run) * 16);
  KilnMoments nodes[16];
  KILN_EACH(i, 16) {
    const kiln_index place = 2 * (((run * 16 + metal::min(i, live)) * 4 + lane) * segments + segment);
    const KilnMoments loaded = kiln_moments(2 * kiln_vectors_in((run * 16 + metal::min(i, live)) * span, span, vectors), in0[place], in0[place + 1]);
    nodes[i] = loaded;
  }
  const kiln_index place = 2 * (((kiln_index(runs)) * 4 + lane) * segments + segment);
  const KilnMoments loaded = kiln_moments(2 * kiln_vectors_in((kiln_index(runs)) * span, span, vectors), in0[place], in0[place + 1]);
  KilnMoments leftovers = loaded;
  KILN_EACH(pair, 8) {
    const int i = pair * 2;
    if (i + 2 <= live) nodes[i] = kiln_merged(nodes[i], nodes[i + 1]);
    else if (i + 1 <= live) leftovers = kiln_merged(leftovers, nodes[i]);
  }
  KILN_EACH(pair, 4) {
    const int i = pair * 4;
    if (i + 4 <= live) nodes[i] = kiln_merged(nodes[i], nodes[i + 2]);
    else if (i + 2 <= live) leftovers = kiln_merged(leftovers, nodes[i]);
  }
  KILN_EACH(pair, 2) {
    const int i = pair * 8;
    if (i + 8 <= live) nodes[i] = kiln_merged(nodes[i], nodes[i + 4]);
    else if (i + 4 <= live) leftovers = kiln_merged(leftovers, nodes[i]);
  }
  KILN_EACH(pair, 1) {
    const int i = pair * 16;
    if (i + 16 <= live) nodes[i] = kiln_merged(nodes[i], nodes[i + 8]);
    else if (i + 8 <= live) leftovers = kiln_merged(leftovers, nodes[i]);
  }
  out0[2 * item] = live == 16 ? nodes[0].mean : leftovers.mean;
  out0[2 * item + 1] = live == 16 ? nodes[0].squares : leftovers.squares;
