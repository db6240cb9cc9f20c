// What the details pane shows of one item, and the parts that overviews share with it.

const MISSES_SHOWN = 3;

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
const layerLink = (layer) => link(selecting(layer), layer.path || "the model");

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
      pair(
        link({ view: LEVELS[items[0].level], mark: group, find: "" }, group),
        counted(members.length),
      ),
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

function costTable(item) {
  const rows = COSTS.map((cost) => [cost.name, costText(item, cost), costText(item.stock, cost)]);
  return [
    table(["", "mlx-kiln", "stock MLX"], rows),
    gainText(item) && pair("Gain", gainText(item)),
  ];
}

function fateDetails(item, name) {
  const fate = fateOf(item);
  return (
    fate &&
    element(
      "div",
      "fate",
      element("p", "", name && element("span", "code", `${name}: `), fate.words),
      fate.maker && element("p", "", "Its value comes from ", stepLink(fate.maker)),
      fate.reader && element("p", "", "It is read in ", stepLink(fate.reader)),
    )
  );
}

function layerDetails(layer) {
  const slowest = slowestStepOf(layer);
  const again = layer.within.filter((step) => step.part.includes("recomputed"));
  return [
    element("h2", "", layer.path || "the model"),
    pair("Steps", counted(layer.within.length)),
    again.length && pair("Recomputed", inTime(summed(again, (step) => step.seconds))),
    pair("Launches", counted(summed(layer.within, (step) => step.launches))),
    pair("Share of time", shareText(layer.seconds)),
    costTable(layer),
    section("Slowest step", pair(stepLink(slowest), inTime(slowest.seconds))),
    section("Variants", tally(layer.within)),
    missSection([...new Set(layer.within.flatMap(nearMissesOf))]),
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
    fateDetails(step),
    pair("Layer", layerLink(layerOf(step))),
    step.part && pair("Part", step.part),
    step.turns > 1 && pair("Runs", counted(step.turns)),
    pair("Result", step.results.join(", ")),
    pair("Launches", counted(step.launches)),
    step.flops && pair("Work", inFlops(step.flops)),
    costTable(step),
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

function nodeDetails(node) {
  const [{ box }, step] = [node, workerOf(node)];
  return [
    element("h2", "", box.title),
    element("p", "dim code", box.types),
    step ? element("p", "", "Runs in ", stepLink(step)) : fateDetails(node),
    section("Ops", codeLines(box.lines)),
    sourceSection(node.sources, box.op === "input" ? "Name" : undefined),
    missSection(nearMissesOf(node)),
  ];
}

// Once passes only choose variants, a node is the step that it will be.
// `origin` is what was picked. If this view lacks it, the item is a neighbour, and that is said.
function itemDetails(item, origin) {
  if (item.isLayer) return layerDetails(item);
  const isLacking = origin.sources.length && !holdersOf(origin, item.level).length;
  const step = followed(item, PLAN);
  const work = (node) => node && JSON.stringify([node.box.lines, node.box.types, node.sources]);
  const isStep = item === step || work(item) === work(itemsAt(PLAN - 1)[step?.node]);
  return [
    isLacking && origin.level < item.level && fateDetails(origin, origin.sources.at(-1)),
    isStep ? stepDetails(step) : nodeDetails(item),
  ];
}
