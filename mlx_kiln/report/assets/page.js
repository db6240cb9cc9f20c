// Turns keys, clicks and the browser's history into changes of state, and starts the page.

const goingTo = (cell) => (cell ? picking(cell) : {});

function turning(views) {
  return { view: VIEWS[clamped(VIEWS.indexOf(state.view) + views, 0, VIEWS.length - 1)] };
}

// It stays on its side of a pass wherever that side has a node.
function moving(rows) {
  const { view, picked } = shown;
  const row = picked || !Number.isFinite(rows) ? (picked?.row ?? 0) + rows : list.inSight.first;
  const cells = view.rows[clamped(row, 0, view.rows.length - 1)] ?? [];
  return goingTo(picked?.isBefore ? cells.find(Boolean) : cells.findLast(Boolean));
}

function jumping(cells, direction) {
  return goingTo(nextCell(cells, shown.picked?.row ?? list.inSight.first - 1, direction));
}

const pageRows = () => Math.max(list.inSight.last - list.inSight.first, 1);
const changedCells = () => shown.view.cells.filter((cell) => cell.change);

// Each key gives the changes to make to the state.
const SEARCH_KEYS = {
  ArrowUp: () => moving(-1),
  ArrowDown: () => moving(1),
  PageUp: () => moving(-pageRows()),
  PageDown: () => moving(pageRows()),
  Enter: (event) => jumping([...shown.found], event.shiftKey ? -1 : 1),
  Escape: () => {
    byId("list").focus();
    return { find: "" };
  },
};
const KEYS = {
  ...SEARCH_KEYS,
  ArrowLeft: () => turning(-1),
  ArrowRight: () => turning(1),
  Home: () => moving(-Infinity),
  End: () => moving(Infinity),
  Escape: () => NOTHING_SELECTED,
  Enter: (event) =>
    shown.picked?.item.isLayer && !state.find
      ? shown.view.toggling(shown.picked.item)
      : SEARCH_KEYS.Enter(event),
  n: () => jumping(changedCells(), 1),
  N: () => jumping(changedCells(), -1),
  "/": () => {
    byId("search").select();
    return {};
  },
};

const SCROLLING_KEYS = ["PageUp", "PageDown", "Home", "End", "ArrowUp", "ArrowDown"];

function onKey(event) {
  const action = (event.target === byId("search") ? SEARCH_KEYS : KEYS)[event.key];
  const isActivating = event.key === "Enter" && event.target.matches("a, button, summary");
  const isModified = event.altKey || event.ctrlKey || event.metaKey;
  const isReading = SCROLLING_KEYS.includes(event.key) && event.target.closest?.(".kernel");
  if (!action || isActivating || isReading || isModified || byId("kernel").open) return;
  event.preventDefault();
  // A key that is held down is recorded when it is let go.
  (event.repeat ? preview : go)(action(event));
}

// A new search is one entry in the history, however many letters it has.
function onSearch() {
  const method = state.find && !state.mark ? "replaceState" : "pushState";
  preview({ find: byId("search").value, mark: "" });
  record(method);
}

function onAddress() {
  preview(parsed(location.hash), { isRestored: true });
}

function onResize() {
  if (shown.picked) list.reveal(shown.picked.row);
  redraw();
  drawCharts();
}

onAddress();
addEventListener("hashchange", onAddress);
addEventListener("keydown", onKey);
addEventListener("keyup", (event) => event.key in KEYS && record());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", onResize);
new ResizeObserver(onResize).observe(byId("list"));
byId("list").addEventListener("scroll", redraw);
byId("search").addEventListener("input", onSearch);
byId("kernel").addEventListener("cancel", () => go({ kernel: "" }));
byId("change").addEventListener("click", () => go(KEYS.n()));
byId("map").addEventListener("click", ({ offsetY, target }) => {
  const count = shown.view.rows.length;
  if (count)
    list.scrollTo(clamped(Math.floor((offsetY / target.clientHeight) * count), 0, count - 1));
});
