// What the details pane shows while nothing is picked.

const SLOWEST_SHOWN = 5;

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

function peakSection() {
  const step = steps[data.peak_step - 1];
  const amount = `${inBytes(data.peak_bytes)}, with ${inBytes(data.weight_bytes)} of weights, `;
  return section(
    "The peak",
    element("p", "", amount, step ? ["at ", stepLink(step)] : "while the first run loads them"),
    step && state.view === "layers"
      ? layerLink(layerOf(step))
      : step?.sources.map((name) => nodeLink(name, "import")),
  );
}

function segmentSection() {
  const isWorthListing = data.segments.length > 1 || data.segments[0]?.runs > 1;
  return section(
    "Segments of the call",
    isWorthListing &&
      data.segments.map(({ first_step: first, step_count: count, runs }) => {
        const own = steps.slice(first - 1, first - 1 + count);
        const name = count
          ? link(selecting(own[0]), `steps ${first} to ${first + count - 1}`)
          : "no step";
        const seconds = summed(own, (step) => step.seconds);
        return pair(name, `${plural(runs, "run")}, ${inTime(seconds)}`);
      }),
  );
}

// What holds for the whole plan, however it is listed.
function planNotes(hint) {
  const times = isTimed ? "measured" : `modelled on an ${data.chip}`;
  const stock =
    " Stock MLX is this model in MLX's own ops under mx.compile, with no memory limit. " +
    "Its memory is counted as if each op ran apart.";
  return [
    element("p", "dim", `${hint} Times are ${times}.`, data.stock && stock),
    data.notes.map((note) => element("p", "", note)),
    sourceSection(data.waiting, "What follows these depends on data, and is not shown"),
  ];
}

function layersDetails() {
  const slowest = slowestLayers.slice(0, SLOWEST_SHOWN).map(({ layer, seconds }) => {
    const amount = `${inTime(seconds)} over ${plural(layer.own.length, "step")}`;
    return pair(layerLink(layer), amount);
  });
  return [
    element("h2", "", "Layers"),
    planNotes("Click a layer to open it. Its gain is stock MLX's time over ours."),
    section("Slowest layers", slowest),
    segmentSection(),
    section(
      "Not compiled",
      data.left.map((words) => element("p", "", words)),
    ),
    peakSection(),
  ];
}

function planDetails() {
  const slowest = slowestFirst(steps.filter((step) => step.seconds)).slice(0, SLOWEST_SHOWN);
  return [
    element("h2", "", "The plan"),
    planNotes("Click a step for its reason and its Metal."),
    segmentSection(),
    peakSection(),
    missSection(nearMisses),
    section(
      "Slowest steps",
      slowest.map((step) => pair(link(selecting(step), stepName(step)), inTime(step.seconds))),
    ),
    section("Variants", tally(steps)),
  ];
}
