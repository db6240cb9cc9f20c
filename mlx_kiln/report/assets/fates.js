// What becomes of a node from level to level, and which step does its work.

const nodeOf = (item) => (item.level === PLAN ? itemsAt(PLAN - 1)[item.node] : item);
const readersAt = memoised((level) => indexed(itemsAt(level), (item) => item.reads));
const readersOf = (node) => readersAt(node.level).get(node.index) ?? [];
const operandsOf = (node) => node.reads.map((index) => itemsAt(node.level)[index]);

// The first answer that `answerFor` has for the nodes that `next` leads to, the nearest first.
function nearest(node, next, answerFor) {
  const reached = new Set(next(node));
  for (const other of reached) {
    const answer = answerFor(other);
    if (answer) return answer;
    for (const further of next(other)) reached.add(further);
  }
}

const rowsAt = memoised((level) => {
  const pairs = pairsAt(level);
  return indexed(pairs.keys(), (row) => pairs[row].filter(Boolean));
});

// The item on one side of a level's pairs that stands for the same nodes as one of the other side.
// It is in the same row, or the next if a pass merged the item into that, or else the nearest.
function counterpart(item, level, side) {
  const pairs = pairsAt(level);
  const [row] = rowsAt(level).get(item) ?? [];
  if (!item.sources.length) return pairs[row]?.[side];
  const kin = item.sources.flatMap((name) => itemsBySource(level - 1 + side).get(name) ?? []);
  const own = row ?? (item.index * pairs.length) / itemsAt(item.level).length;
  const distance = (other) => {
    const ahead = (rowsAt(level).get(other)?.[0] ?? Infinity) - own;
    return ahead < 0 ? 0.5 - ahead : ahead;
  };
  if (kin.length) return kin.reduce((a, b) => (distance(b) < distance(a) ? b : a));
}

// For a node that has none, that of the nearest node which reads its value, or else makes it.
function counterpartOrNeighbour(item, level, side) {
  const of = (other) => counterpart(other, level, side);
  if (item.level === PLAN) return nodeOf(item);
  return of(item) ?? nearest(item, readersOf, of) ?? nearest(item, operandsOf, of);
}

// What an item becomes, or came from, at another level. A layer goes as its slowest step.
function followed(item, level) {
  if (item?.isLayer) return followed(slowestStepOf(item), level);
  const origin = item;
  while (item && item.level !== level) {
    const side = Number(item.level < level);
    const next = counterpartOrNeighbour(item, item.level + side, side);
    // A fusion's strips need not each hold every node, so the first node's own name leads.
    const holders = next ? holdersOf(origin, next.level) : [];
    item = holders.length && !holders.includes(next) ? nearestTo(next, holders) : next;
  }
  return item;
}

function holdersOf(item, level) {
  return item.sources.flatMap((name) => itemsBySource(level).get(name) ?? []);
}

function nearestTo({ index }, items) {
  return items.reduce((a, b) => (Math.abs(b.index - index) < Math.abs(a.index - index) ? b : a));
}

// The step that computes for a node, or moves its data.
function workerOf(item) {
  const working = holdersOf(item, PLAN).filter((step) => step.launches);
  const step = working.length || !item.sources.length ? followed(item, PLAN) : undefined;
  if (working.length) return nearestTo(step ?? working[0], working);
  return step?.launches && step.node === followed(item, PLAN - 1)?.index ? step : undefined;
}

// For an item that no step computes: why, and the steps that make its value and that read it.
function fateOf(item) {
  const node = nodeOf(item);
  if (!node || (item.level === PLAN ? item.launches : workerOf(item))) return undefined;
  const gone = LEVELS.findIndex((_, level) => level > node.level && !holdersOf(node, level).length);
  const isRemoved = node.sources.length && gone > 0 && gone < PLAN;
  return {
    words:
      node.box.op === "input"
        ? "It is an input."
        : isRemoved
          ? `The pass ${LEVELS[gone]} removed it.`
          : "It is a view, so no data moves.",
    maker: nearest(node, operandsOf, workerOf),
    reader: nearest(node, readersOf, workerOf),
  };
}
