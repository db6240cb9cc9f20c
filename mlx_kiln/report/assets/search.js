// Finds text: in the rows, or failing that in their details. The page highlights it anywhere.

const normalised = (text) => text.toLowerCase().replace(/\s+/g, " ");
const joined = (...texts) => normalised(texts.flat(Infinity).filter(Boolean).join(" "));
const kernelText = memoised((name) => normalised(data.kernels[name]));

const rowTexts = memoised((view) =>
  view.cells.map(({ item }) => joined(Object.values(view.fields(item)), item.sources)),
);

const detailTexts = memoised((view) =>
  view.cells.map(({ item }) =>
    item.isLayer
      ? ""
      : joined(
          opLines(item),
          nearMissesOf(item).map((miss) => [miss.reason, miss.rule]),
          stepsOf(item).map((step) => [
            stepName(step),
            verdictOf(step),
            step.reason,
            step.results,
            step.calls,
            Object.entries(step.thresholds).map(([name, value]) => thresholdOrigin(name, value)),
          ]),
        ),
  ),
);

// A step itself, or the first that does the work of a node.
function stepsOf(item) {
  if (item.isLayer) return [];
  return item.level === PLAN
    ? [item]
    : (itemsBySource(PLAN).get(item.sources.at(-1))?.slice(0, 1) ?? []);
}

function matchingCells(view, query) {
  const wanted = normalised(query).trim();
  if (!wanted) return [];
  const inRows = view.cells.filter((_, index) => rowTexts(view)[index].includes(wanted));
  if (inRows.length) return inRows;
  const kernels = new Set(
    Object.keys(data.kernels).filter((name) => kernelText(name).includes(wanted)),
  );
  return view.cells.filter(
    ({ item }, index) =>
      detailTexts(view)[index].includes(wanted) ||
      stepsOf(item).some((step) => step.kernels.some((name) => kernels.has(name))),
  );
}

// Highlights the query wherever one piece of the page's text holds it, and returns those ranges.
function highlight(query) {
  const wanted = query.trim().toLowerCase();
  const texts = document.createTreeWalker(byId("page"), NodeFilter.SHOW_TEXT);
  const ranges = [];
  while (wanted && texts.nextNode()) {
    const text = texts.currentNode;
    const start = text.data.toLowerCase().indexOf(wanted);
    if (start < 0 || start + wanted.length > text.length || byId("found").contains(text)) continue;
    const range = new Range();
    range.setStart(text, start);
    range.setEnd(text, start + wanted.length);
    ranges.push(range);
  }
  CSS.highlights?.set("found", new Highlight(...ranges));
  return ranges;
}
