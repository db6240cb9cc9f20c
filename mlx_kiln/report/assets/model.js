// The model at each level: as imported, after each pass, and as a plan.
// An item is a node of one level's graph, or a step of the plan.

const data = JSON.parse(byId("data").textContent);
const LEVELS = ["import", ...data.passes.map((pass) => pass.name), "plan"];
const PLAN = LEVELS.length - 1;
const VIEWS = ["layers", ...LEVELS];
const isTimed = data.timing !== null;

// Where there are measured times, they take the place of the modelled ones.
const steps = data.steps.map((step, index) => ({
  ...step,
  ...(isTimed && {
    seconds: step.turns * (step.timing?.seconds ?? 0),
    stock: { ...step.stock, seconds: step.turns * (step.timing?.stock_seconds ?? 0) },
  }),
  level: PLAN,
  index,
  sources: step.nodes,
  group: `${step.op}: ${step.variant}`,
}));
const stepName = (step) => `${step.index + 1}. ${step.title}`;
const whereText = (step) => [step.layer, step.part].filter(Boolean).join(", ");
const totals = { ...data.totals, ...(isTimed && { seconds: data.timing.seconds }) };
const stockTotals = { ...data.stock, ...(isTimed && { seconds: data.timing.stock_seconds }) };

// The figures that stand beside stock MLX's, in a step or in the totals.
const COSTS = [
  { key: "seconds", name: "time", format: inTime },
  { key: "bytes_moved", name: "moved", format: inBytes },
  { key: "memory_bytes", name: "memory", format: inBytes },
];

const boxNumbered = memoised((number) => {
  const spelt = (field) => (Array.isArray(field) ? field.map(spelt) : data.graphs.texts[field]);
  const [op, title, types, variant, lines, sources] = spelt(data.graphs.boxes[number]);
  return { op, title, types, variant, lines, sources };
});

const isIdle = (level) => data.graphs.levels[level] === null;

const itemsAt = memoised((level) => {
  if (level === PLAN) return steps;
  const { nodes } = data.graphs.levels.slice(0, level + 1).findLast(Boolean);
  return nodes.map(([number, ...distances], index) => {
    const [box, reads] = [boxNumbered(number), distances.map((distance) => index - distance)];
    return { level, index, box, reads, sources: box.sources, group: box.op };
  });
});

const itemsBySource = memoised((level) => indexed(itemsAt(level), (item) => item.sources));

const nearMisses = data.passes.flatMap((pass) => pass.declined);
const missesBySource = indexed(nearMisses, (miss) => miss.nodes);

function nearMissesOf(item) {
  return [...new Set(item.sources.flatMap((name) => missesBySource.get(name) ?? []))];
}

// A level's rows: each an item of the level before, and what it became. Either may be missing.
const pairsAt = memoised((level) => {
  if (level === 0) return itemsAt(0).map((item) => [undefined, item]);
  const [before, after] = [itemsAt(level - 1), itemsAt(level)];
  if (isIdle(level)) return after.map((item) => [before[item.index], item]);
  const indices = data.graphs.levels[level]?.rows ?? steps.map((step) => [step.node, step.index]);
  return indices.map(([old, made]) => [before[old], after[made]]);
});

// The earliest item that stands for a node of the model.
function itemNamed(name) {
  const level = LEVELS.findIndex((_, each) => itemsBySource(each).has(name));
  return level < 0 ? undefined : itemsBySource(level).get(name)[0];
}
