// Makes the page show the state. Nothing else changes what is selected.

const viewAt = memoised((level) => (level === PLAN ? new PlanView() : new GraphView(level)));
const layersViewFor = memoised((text) => new LayersView(new Set(layersIn(text))));
const list = new RowList(byId("list"), decorate);
const charts = makeCharts();

// What the state comes to: the open view, and its picked, related and found cells.
let shown = { state: {}, view: null, picked: null, related: new Set(), found: new Set() };

function decorate(cell, made) {
  made.ariaSelected = String(cell === shown.picked);
  made.classList.toggle("related", shown.related.has(cell));
  made.classList.toggle("found", shown.found.has(cell));
  made.onclick = () =>
    go(
      cell.item.isLayer
        ? shown.view.toggling(cell.item)
        : picking(cell === shown.picked ? null : cell),
    );
}

function cellFor(view, item) {
  const cellOf = (target) => view.cells.find((cell) => cell.item === target);
  return cellOf(item) ?? cellOf(followed(item, view.level));
}

// Among the layers, whatever is open stays so.
function picking(cell) {
  const { open } = shown.view;
  return { at: cell ? placeOf(cell) : "", ...(open && { open: openText(open) }) };
}

function viewFor(origin) {
  if (state.view !== "layers") return viewAt(LEVELS.indexOf(state.view));
  const picked = origin?.isLayer ? origin : followed(origin, PLAN);
  return layersViewFor(openText(openLayers(state, picked)));
}

function selection() {
  const origin = itemAt(state.at);
  const view = viewFor(origin);
  const picked =
    origin && (view.cells.find((cell) => placeOf(cell) === state.at) ?? cellFor(view, origin));
  const names = new Set((origin?.within ?? [origin]).flatMap((item) => item?.sources ?? []));
  const related = view.cells.filter(({ item }) => item.sources.some((name) => names.has(name)));
  const found = state.find
    ? matchingCells(view, state.find)
    : view.cells.filter(({ item }) => item.group === state.mark);
  return { state, view, origin, picked, related: new Set(related), found: new Set(found) };
}

// The picked cell if it is in sight, or else the top one, and how far down the list's box it is.
function bookmark() {
  if (!shown.view?.rows.length) return null;
  const { first, last } = list.inSight;
  const isInSight = shown.picked?.row >= first && shown.picked?.row <= last;
  const cell = isInSight ? shown.picked : shown.view.rows[first].findLast(Boolean);
  return { cell, offset: list.offsetOf(cell.row) };
}

function openView({ view, picked }, previous, mark) {
  byId("passes").querySelector("[aria-current]").scrollIntoView({ block: "nearest" });
  byId("heading").textContent = view.heading;
  byId("change").hidden = !view.cells.some((cell) => cell.change);
  byId("columns").replaceChildren(view.columns());
  list.show(view);
  const cell = picked ?? (mark?.cell.row && cellFor(view, mark.cell.item));
  const staysPut = !picked || mark?.cell === previous.picked;
  if (cell) list.scrollTo(cell.row, staysPut ? mark?.offset : undefined);
}

function foundText({ picked, found }, ranges) {
  const rows = [...new Set([...found].map((cell) => cell.row))];
  const position = rows.indexOf(picked?.row) + 1;
  if (rows.length)
    return `${position ? `${counted(position)} of ` : ""}${plural(rows.length, "row")}`;
  if (!state.find.trim()) return "";
  return ranges.length ? `${plural(ranges.length, "place")} on the page` : "Not found";
}

function render({ isRestored } = {}) {
  const [previous, mark] = [shown, bookmark()];
  shown = selection();
  const { view, origin, picked, found } = shown;
  const changed = (...keys) => keys.some((key) => state[key] !== previous.state[key]);

  byId("figures").replaceChildren(...figures());
  byId("passes").replaceChildren(...viewLinks());
  byId("details").replaceChildren(
    element("div", "", picked ? itemDetails(picked.item, origin) : view.overview()),
  );
  if (changed("view", "at")) byId("details").scrollTop = 0;
  if (byId("search").value !== state.find) byId("search").value = state.find;
  if (changed("kernel")) showKernel(byId("kernel"), state.kernel);

  const showsPicked = picked && (isRestored || changed("view", "at"));
  if (changed("view")) openView(shown, previous, mark);
  else if (view !== previous.view) list.replace(view);
  if (showsPicked && !changed("view")) list.reveal(picked.row);
  const isNewSearch = changed("find", "mark") && !showsPicked;
  if (isNewSearch && found.size) list.reveal(nextCell([...found], list.inSight.first - 1, 1).row);
  list.redecorate();
  redraw();
  drawCharts();
}

// All that depends on what is in sight, or on the window's size.
function redraw() {
  list.fillAround();
  byId("found").textContent = foundText(shown, highlight(state.find));
  drawMap(byId("map"), shown.view, shown.found.size ? shown.found : shown.related, list.inSight);
}

function drawCharts() {
  const step = shown.picked && followed(shown.picked.item, PLAN);
  for (const chart of charts) chart.draw(step);
}

// The nearest of some cells past a row, going down (1) or up (-1), and round at the end.
function nextCell(cells, row, direction) {
  const next =
    direction > 0
      ? (cells.find((cell) => cell.row > row) ?? cells[0])
      : (cells.findLast((cell) => cell.row < row) ?? cells.at(-1));
  return next && cells.findLast((cell) => cell.row === next.row);
}
