// What the panel on the right shows.

function section(title, ...contents) {
  return contents.flat(Infinity).some(Boolean) ? [element("h3", "", title), contents] : [];
}

function pair(name, value) {
  return element("div", "pair", element("span", "", name), element("span", "dim", value));
}

function codeLines(lines) {
  return lines.map((line) => element("div", "code", line));
}

function tally(items, keyOf) {
  const groups = [...grouped(items, keyOf)].sort((a, b) => b[1].length - a[1].length);
  return groups.map(([key, members]) => clickable(
    element("button", "", pair(key, counted(members.length))), () => markItems(members),
  ));
}

function importDetails(nodes) {
  const hint = "Step through the passes with the left and right arrow keys, and click any row.";
  return [
    element("h2", "", data.title),
    element("p", "dim", hint),
    section("Ops", tally(nodes, (node) => node.box.op)),
  ];
}

function nearMisses(passes) {
  const misses = passes.flatMap((pass) => pass.declined);
  return [...grouped(misses, (miss) => miss.reason)].map(([reason, alike]) => clickable(
    element("button", "miss", reason, element("div", "dim", `${alike[0].rule} × ${alike.length}`)),
    () => markItems(standingFor(alike.flatMap((miss) => miss.nodes))),
  ));
}

function passDetails(pass) {
  const fired = Object.entries(pass.fired).map(([rule, count]) => pair(rule, `× ${counted(count)}`));
  const nodes = `${counted(pass.nodes_before)} → ${counted(pass.nodes_after)} nodes`;
  return [
    element("h2", "", pass.name),
    element("p", "dim", `${nodes}, in ${inTime(pass.seconds)}`),
    section("Rewrites", fired),
    section("Near misses", nearMisses([pass])),
  ];
}

function planDetails() {
  const costliest = steps.filter(costOf).sort((a, b) => costOf(b) - costOf(a)).slice(0, 5);
  const link = (step) => clickable(
    element("button", "", pair(`${step.row + 1}. ${step.title}`, inCost(costOf(step)))),
    () => openStep(step),
  );
  const staged = `It has ${data.stages} stages, between which the model waits for checks or sizes.`;
  return [
    element("h2", "", "The plan"),
    element("p", "dim", "Click a step for its reason, its source nodes and its Metal."),
    data.stages > 1 && element("p", "", staged),
    section("What follows these depends on data, and is not shown", codeLines(data.waiting)),
    section(isTimed ? "Slowest steps" : "Steps that move the most", costliest.map(link)),
    section("Near misses", nearMisses(data.passes)),
    section("Variants", tally(steps, (step) => `${step.op}: ${step.variant}`)),
  ];
}

function nodeDetails(box) {
  return [
    element("h2", "", box.title),
    element("p", "dim code", box.types),
    section("Ops", codeLines(box.lines)),
    section(box.op === "input" ? "Name" : "Source nodes", codeLines(box.sources)),
  ];
}

function thresholdDetails([name, value]) {
  const preset = data.defaults[name];
  const origin = preset.value === value ? preset.source : `the default is ${counted(preset.value)}`;
  return [pair(name, counted(value)), element("p", "dim", origin)];
}

function highlighted(source) {
  const tokens = /(\/\/.*|^\s*#.*)|\b(const|for|if|else|return|void|bool|float|half|u?int|u?long|device|threadgroup|constant|template|struct|inline)\b/gm;
  const parts = source.split(tokens);
  const styles = [null, "dim", "accent"];
  return element("pre", "", parts.map((text, index) => (
    index % 3 && text ? element("span", styles[index % 3], text) : text
  )));
}

function kernelDetails([name, calls]) {
  const source = data.kernels[name];
  const start = Math.max(source.indexOf("[[kernel]]"), 0);
  return [
    element("p", "code", element("b", "", name)),
    calls.map(([, parameters]) => element("p", "dim code", parameters)),
    element("details", "", element("summary", "", "Header"), highlighted(source.slice(0, start))),
    highlighted(source.slice(start)),
  ];
}

function stepDetails(step) {
  const { timing } = step;
  return [
    element("h2", "", `${step.row + 1}. ${step.title}`),
    element("p", "", element("b", "accent", `${step.kind}, ${step.variant}: `), step.reason),
    pair("Result", step.results.join(", ")),
    pair("Launches", counted(step.launches)),
    step.flops && pair("Work", inFlops(step.flops)),
    pair("Moved", inBytes(step.bytes_moved)),
    pair("Memory in use", inBytes(step.memory_bytes)),
    timing && pair("Time", `${inTime(timing.seconds)} (stock: ${inTime(timing.stock_seconds)})`),
    section("Thresholds", Object.entries(step.thresholds).map(thresholdDetails)),
    section("Source nodes", codeLines(step.sources)),
    section("Metal", [...grouped(step.calls, ([name]) => name)].map(kernelDetails)),
  ];
}
