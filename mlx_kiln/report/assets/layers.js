// The model's own modules as a tree, the slowest first, which opens down to steps.

// An index belongs to the name before it, so "up_blocks.2.conv" is two levels deep.
function ancestorPaths(path) {
  return [...path.matchAll(/\.(?!\d+(?:\.|$))|$/g)].map((end) => path.slice(0, end.index));
}

const summed = (items, amountOf) => items.reduce((sum, item) => sum + (amountOf(item) ?? 0), 0);
const slowestFirst = (items) => items.toSorted((a, b) => b.seconds - a.seconds);

function costsOf(figures) {
  return {
    seconds: summed(figures, (each) => each?.seconds),
    bytes_moved: summed(figures, (each) => each?.bytes_moved),
    memory_bytes: largest(figures.map((each) => each?.memory_bytes ?? 0)),
  };
}

// Every module that a step works for. `own` are its steps, and `within` has its children's too.
function makeLayers() {
  const within = indexed(steps, (step) => ancestorPaths(step.layer));
  const own = indexed(steps, (step) => [step.layer]);
  const byPath = new Map();
  const top = { path: "", depth: -1, children: [], own: [] };
  for (const [path, members] of within) {
    const above = byPath.get(ancestorPaths(path).at(-2)) ?? top;
    // A module that only holds one other gives it its row.
    const isSole = above !== top && above.within.length === members.length;
    const layer = Object.assign(isSole ? above : { parent: above, depth: above.depth + 1 }, {
      ...costsOf(members),
      stock: costsOf(members.map((step) => step.stock)),
      path,
      within: members,
      own: own.get(path) ?? [],
      children: [],
      isLayer: true,
      sources: [],
    });
    if (!isSole) above.children.push(layer);
    byPath.set(path, layer);
  }
  const all = [...new Set(byPath.values())];
  for (const [index, layer] of all.entries()) layer.index = index;
  return { top, all, byPath };
}

const layers = makeLayers();
const totalSeconds = summed(steps, (step) => step.seconds);
const layerOf = (step) => layers.byPath.get(step.layer);
const lineOf = (layer) => (layer?.isLayer ? [...lineOf(layer.parent), layer] : []);
const slowestStepOf = (layer) => slowestFirst(layer.within)[0];

// Layers by the time of their own steps, so that no container hides the one that is slow.
const slowestLayers = slowestFirst(
  layers.all
    .filter((layer) => layer.own.length)
    .map((layer) => ({ layer, seconds: summed(layer.own, (step) => step.seconds) })),
);

function gainText({ seconds, stock }) {
  return seconds && stock?.seconds ? `${Number((stock.seconds / seconds).toPrecision(2))}×` : "";
}

const shareText = (seconds) => `${Math.round((100 * seconds) / (totalSeconds || 1))}%`;

// The layers that are open, as the address has them. "-" is none; nothing, the way to the slowest.
function openText(open) {
  const indices = [...open].map((layer) => layer.index);
  return indices.sort((a, b) => a - b).join("-") || "-";
}

const layersIn = (text) => text.split("-").flatMap((index) => layers.all[index] ?? []);

function openLayers({ open, find }, picked) {
  const chosen = open ? layersIn(open) : lineOf(slowestLayers[0]?.layer.parent);
  const wanted = normalised(find).trim();
  const found = wanted ? layers.all.filter(({ path }) => normalised(path).includes(wanted)) : [];
  const holder = picked?.isLayer ? picked.parent : picked && layerOf(picked);
  const holders = [holder, ...found.map((layer) => layer.parent)];
  return new Set([...chosen, ...holders.flatMap(lineOf)]);
}

class LayersView {
  level = PLAN;
  heading = "Layers";
  overview = layersDetails;
  cells = [];

  constructor(open) {
    this.open = open;
    this.add(layers.top);
    this.rows = this.cells.map((cell) => [cell]);
  }

  add({ children, own, depth }) {
    for (const item of [...slowestFirst(children), ...own]) {
      this.cells.push({ item, level: PLAN, row: this.cells.length, depth: depth + 1 });
      if (this.open.has(item)) this.add(item);
    }
  }

  // The change of state that opens this layer if it is closed, and closes it if it is open.
  toggling(layer) {
    const open = new Set(this.open);
    if (!open.delete(layer)) open.add(layer);
    return { at: placeOfItem(layer), open: openText(open) };
  }

  columns() {
    const titles = { title: "layer", result: "steps", variant: "share of time", work: "gain" };
    return element("div", "step", fieldElements({ ...titles, ...costTitles() }));
  }

  rowElements(first, last, adopt) {
    return this.cells.slice(first, last).map((cell) => {
      const { item } = cell;
      const made = element("div", "step nested", fieldElements(this.fields(item)));
      made.classList.add(item.isLayer ? "module" : item.launches ? `by-${item.kind}` : "idle");
      if (item.isLayer) made.ariaExpanded = String(this.open.has(item));
      made.style.setProperty("--depth", cell.depth);
      made.style.setProperty("--share", shareText(item.seconds));
      return adopt(cell, made);
    });
  }

  fields(item) {
    const own = item.isLayer
      ? {
          title: item.path || "the model",
          result: plural(item.within.length, "step"),
          variant: shareText(item.seconds),
        }
      : {
          number: `${item.index + 1}`,
          title: item.title,
          result: item.part || item.results.at(-1),
          variant: item.variant,
        };
    return { ...own, work: gainText(item), ...costTexts(item) };
  }
}
