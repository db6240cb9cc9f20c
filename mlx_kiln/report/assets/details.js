// What the details pane shows: an overview of the view, or all about one item.

const MISSES_SHOWN = 3;
const COSTLIEST_SHOWN = 5;

function section(title, ...contents) {
  return contents.flat(Infinity).some(Boolean) && [element("h3", "", title), contents];
}

function pair(name, value) {
  return element("div", "pair", element("span", "", name), element("span", "dim", value));
}

function table(titles, rows) {
  const line = (tag, cells) =>
    element(
      "tr",
      "",
      cells.map((cell) => element(tag, "", cell)),
    );
  return element(
    "table",
    "",
    line("th", titles),
    rows.map((row) => line("td", row)),
  );
}

const codeLines = (lines) => lines.map((line) => element("div", "code", line));
const stepLink = (step) => link(selecting(step), `step ${stepName(step)}`);

// A node of the model, by name. The link goes to what stands for it in this view, or in another.
function nodeLink(name, view = state.view) {
  const item = itemNamed(name);
  return element("div", "code", item ? link({ view, at: placeOfItem(item) }, name) : name);
}

function sourceSection(names, title = "Source nodes") {
  return section(
    title,
    names.map((name) => nodeLink(name, "import")),
  );
}

function tally(items) {
  const groups = [...indexed(items, (item) => [item.group])];
  return groups
    .sort(([, a], [, b]) => b.length - a.length)
    .map(([group, members]) =>
      pair(link({ mark: group, find: "" }, group), counted(members.length)),
    );
}

function missDetails({ nodes }) {
  const covering = nodes.flatMap((name) => itemsBySource(PLAN).get(name)?.slice(0, 1) ?? []);
  const inSteps = [...new Set(covering)].map((step) => element("div", "", "in ", stepLink(step)));
  return element(
    "div",
    "place",
    nodes.map((name) => nodeLink(name)),
    inSteps,
  );
}

// Made only when it is opened, since a large model repeats a near miss in every layer.
function moreMisses(misses) {
  const more = element("details", "", element("summary", "", `${counted(misses.length)} more`));
  more.addEventListener("toggle", () => more.append(...misses.map(missDetails)), { once: true });
  return more;
}

function missSection(misses) {
  const byReason = [...indexed(misses, (miss) => [miss.reason])];
  return section(
    "Near misses",
    byReason.map(([reason, alike]) =>
      element(
        "div",
        "miss",
        element(
          "p",
          "",
          reason,
          element("span", "dim", ` (${alike[0].rule} × ${counted(alike.length)})`),
        ),
        alike.slice(0, MISSES_SHOWN).map(missDetails),
        alike.length > MISSES_SHOWN && moreMisses(alike.slice(MISSES_SHOWN)),
      ),
    ),
  );
}

function importDetails() {
  return [
    element("h2", "", data.title),
    element(
      "p",
      "dim",
      "Go through the passes with the left and right arrow keys, and click any row.",
    ),
    section("Ops", tally(itemsAt(0))),
  ];
}

function passDetails(pass) {
  const fired = Object.entries(pass.fired).map(([rule, count]) =>
    pair(rule, `× ${counted(count)}`),
  );
  const nodes = `${counted(pass.nodes_before)} → ${plural(pass.nodes_after, "node")}`;
  return [
    element("h2", "", pass.name),
    element("p", "dim", `${nodes}, in ${inTime(pass.seconds)}`),
    section("Rewrites", fired),
    missSection(pass.declined),
  ];
}

function costTable(ours, stock) {
  const rows = COSTS.map((cost) => [cost.name, costText(ours, cost), costText(stock, cost)]);
  return table(["", "mlx-kiln", "stock MLX"], rows);
}

function peakSection() {
  const step = steps[data.peak_step - 1];
  const amount = `${inBytes(data.peak_bytes)}, with ${inBytes(data.weight_bytes)} of weights, `;
  return section(
    "The peak",
    element("p", "", amount, step ? ["at ", stepLink(step)] : "while the first run loads them"),
    step?.sources.map((name) => nodeLink(name, "import")),
  );
}

function planDetails() {
  const costliest = steps.filter((step) => step.seconds).sort((a, b) => b.seconds - a.seconds);
  const times = isTimed ? "measured" : `modelled on an ${data.chip}`;
  const stock =
    " Stock MLX is this model in MLX's own ops under mx.compile, with no memory limit. " +
    "Its memory is counted as if each op ran apart.";
  const staged = `It has ${data.stages} stages, between which the model waits for checks or sizes.`;
  return [
    element("h2", "", "The plan"),
    element(
      "p",
      "dim",
      `Click a step for its reason and its Metal. Times are ${times}.`,
      data.stock && stock,
    ),
    data.stages > 1 && element("p", "", staged),
    sourceSection(data.waiting, "What follows these depends on data, and is not shown"),
    peakSection(),
    missSection(nearMisses),
    section(
      "Slowest steps",
      costliest
        .slice(0, COSTLIEST_SHOWN)
        .map((step) => pair(link(selecting(step), stepName(step)), inTime(step.seconds))),
    ),
    section("Variants", tally(steps)),
  ];
}

const verdictOf = (step) => `${[...new Set([step.kind, step.variant])].join(", ")}: `;

function thresholdOrigin(name, value) {
  const preset = data.defaults[name];
  return preset.value === value ? preset.source : `the default is ${counted(preset.value)}`;
}

function stepDetails(step) {
  const thresholds = Object.entries(step.thresholds).map(([name, value]) => [
    pair(name, counted(value)),
    element("p", "dim", thresholdOrigin(name, value)),
  ]);
  return [
    element("h2", "", stepName(step)),
    element("p", "", element("b", "accent", verdictOf(step)), step.reason),
    step.index + 1 === data.peak_step && element("p", "accent", "Memory peaks at this step."),
    pair("Result", step.results.join(", ")),
    pair("Launches", counted(step.launches)),
    step.flops && pair("Work", inFlops(step.flops)),
    costTable(step, step.stock),
    section("Thresholds", thresholds),
    missSection(nearMissesOf(step)),
    sourceSection(step.sources),
    element(
      "details",
      "ops",
      element("summary", "", plural(step.ops.length, "op")),
      codeLines(opLines(step)),
    ),
    section("Metal", [...indexed(step.calls, ([name]) => [name])].map(kernelDetails)),
  ];
}

function opLines(item) {
  return (item.box ?? itemsAt(PLAN - 1)[item.node]?.box)?.lines ?? item.ops;
}

function nodeDetails(node, step) {
  const { box } = node;
  return [
    element("h2", "", box.title),
    element("p", "dim code", box.types),
    step?.sources.some((name) => box.sources.includes(name)) &&
      element("p", "", "Runs in ", stepLink(step)),
    section("Ops", codeLines(box.lines)),
    sourceSection(node.sources, box.op === "input" ? "Name" : undefined),
    missSection(nearMissesOf(node)),
  ];
}

// Once passes only choose variants, a node is the step that it will be.
function itemDetails(item) {
  const step = followed(item, PLAN);
  const work = (node) => node && JSON.stringify([node.box.lines, node.box.types, node.sources]);
  const isStep = item === step || work(item) === work(itemsAt(PLAN - 1)[step?.node]);
  return isStep ? stepDetails(step) : nodeDetails(item, step);
}
