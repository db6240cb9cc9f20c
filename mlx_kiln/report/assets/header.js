// The model's figures, and the list of views.

function figure(name, value, note) {
  const parts = [
    element("dt", "", name),
    element("dd", "value", value),
    element("dd", "stock", note),
  ];
  return element("div", "", parts);
}

function beside(key, format) {
  const [ours, stock] = [totals[key], stockTotals[key]];
  const ratio = ours && stock ? ` (${Number((stock / ours).toPrecision(2))}×)` : "";
  return [format(ours), stock !== undefined && `stock ${format(stock)}${ratio}`];
}

function figures() {
  const generated = steps.filter((step) => step.kind === "generated").length;
  const nodesToSteps = `${counted(data.passes[0].nodes_before)} → ${counted(steps.length)}`;
  const peak = steps[data.peak_step - 1];
  return [
    figure("nodes → steps", nodesToSteps, `${counted(generated)} generated`),
    figure("launches", ...beside("launches", counted)),
    figure("work", ...beside("flops", inFlops)),
    figure(
      isTimed ? "measured time" : `time, modelled on ${data.chip}`,
      ...beside("seconds", inTime),
    ),
    figure("moved", ...beside("bytes_moved", inBytes)),
    figure(
      ["peak memory", peak && [", at ", link(selecting(peak), `step ${data.peak_step}`)]],
      ...beside("memory_bytes", inBytes),
    ),
    data.limit_bytes && figure("memory limit", inBytes(data.limit_bytes), ""),
  ].filter(Boolean);
}

function viewLinks() {
  const after = data.passes.map((pass) => pass.nodes_after);
  const counts = [slowestLayers.length, data.passes[0].nodes_before, ...after, steps.length];
  return VIEWS.map((name, index) => {
    const level = index - 1;
    const misses = data.passes[level - 1]?.declined.length;
    const made = link(
      { view: name },
      element("span", isIdle(level) ? "dim" : "", name, misses && element("span", "accent", " ●")),
      element("span", "dim", counted(counts[index])),
    );
    made.style.setProperty("--share", `${(100 * counts[index]) / (largest(counts) || 1)}%`);
    if (name === state.view) made.ariaCurrent = "page";
    if (misses) made.title = `Near misses: ${misses}`;
    return made;
  });
}
