// Which view is open, and which of its items are picked and marked. Only visible rows exist.

const PLAN = data.frames.length;
const NAMES = ["import", ...data.passes.map((pass) => pass.name), "plan"];
const list = byId("list");
let position, view, picked, marked;
let followed = [];  // the source nodes of the last pick, which stay marked from pass to pass

function rowOf(item, className, cells) {
  const state = item === picked ? "picked" : marked.has(item) ? "marked" : "";
  const toggle = () => pick(item === picked ? null : item);
  return clickable(element("div", `row ${className} ${state}`, cells), toggle);
}

function drawRows() {
  const first = Math.min(Math.floor(list.scrollTop / ROW_HEIGHT), view.count);
  const last = Math.min(first + Math.ceil(list.clientHeight / ROW_HEIGHT) + 1, view.count);
  byId("rows").style.top = `${first * ROW_HEIGHT}px`;
  byId("rows").replaceChildren(view.rows(first, last));

  const pen = penOf(byId("map"));
  const scale = list.clientHeight / Math.max(view.count, list.clientHeight / ROW_HEIGHT);
  const layers = [["removed", 0, 7], ["added", 7, 7], ["accent", 0, 14]];
  for (const [name, x, width] of layers) {
    pen.fillStyle = colour(name);
    for (const item of view.items) {
      const shown = name === "accent" ? marked.has(item) : item.change === name;
      if (shown) pen.fillRect(x, item.row * scale, width, Math.max(scale, name === "accent" ? 2 : 0));
    }
  }
  pen.strokeStyle = colour("text");
  pen.strokeRect(0.5, first * scale + 0.5, 13, Math.max((last - first) * scale - 1, 2));
}

function draw() {
  drawRows();
  for (const chart of charts) chart.draw(position === PLAN ? picked : picked?.step);
}

function reveal(row) {
  const offset = row * ROW_HEIGHT - list.scrollTop;
  if (offset < 0 || offset > list.clientHeight - ROW_HEIGHT) centre(row);
}

function centre(row) {
  list.scrollTop = (row + 0.5) * ROW_HEIGHT - list.clientHeight / 2;
}

function standingFor(names) {
  const wanted = new Set(names);
  return view.items.filter((item) => item.sources.some((name) => wanted.has(name)));
}

function markItems(items) {
  marked = new Set(items);
  byId("found").textContent = `${counted(items.length)} marked`;
  if (items.length) reveal(items[0].row);
  draw();
}

function pick(item, sources = item?.sources ?? []) {
  [picked, followed, marked] = [item, sources, new Set(standingFor(sources))];
  byId("found").textContent = "";
  byId("details").replaceChildren(element("div", "", item ? view.details(item) : view.overview()));
  byId("details").scrollTop = 0;
  if (item) reveal(item.row);
  draw();
}

// Opens a view at the part of the model that was being looked at.
function show(next) {
  const middle = (list.scrollTop + list.clientHeight / 2) / ROW_HEIGHT;
  const near = (item) => item.sources.length && item.row >= middle;
  const inSight = list.scrollTop > 0 && view.items.find(near)?.sources;
  position = Math.min(Math.max(next, 0), PLAN);
  view = position === PLAN ? new PlanView() : new GraphView(position);
  history.replaceState(null, "", `#${NAMES[position]}`);
  for (const [index, button] of [...byId("passes").children].entries()) {
    button.classList.toggle("current", index === position);
  }
  byId("heading").textContent = view.heading;
  byId("change").hidden = !view.items.some((item) => item.change);
  byId("columns").replaceChildren(view.columns());
  byId("spacer").style.height = `${view.count * ROW_HEIGHT}px`;
  centre(standingFor(followed.length ? followed : inSight || [])[0]?.row ?? 0);
  pick(null, followed);
}

function openStep(step) {
  if (position !== PLAN) show(PLAN);
  pick(step);
}

// The first of some items below the picked row, or else the first of all.
function following(items, row = picked?.row ?? -1) {
  const ordered = items.toSorted((a, b) => a.row - b.row);
  return ordered.find((item) => item.row > row) ?? ordered[0] ?? null;
}

function nextChange() {
  pick(following(view.items.filter((item) => item.change)));
}

function matches() {
  const query = byId("search").value.toLowerCase();
  const holds = (text) => text.toLowerCase().includes(query);
  return query ? view.items.filter((item) => item.words.some(holds) || item.sources.some(holds)) : [];
}

function move(rows) {
  const row = (picked?.row ?? Math.floor(list.scrollTop / ROW_HEIGHT) - rows) + rows;
  pick(view.items.findLast((item) => item.row === row) ?? picked);
}

function fillHeader() {
  const generated = steps.filter((step) => step.kind === "generated").length;
  const figures = {
    "nodes → steps": `${counted(data.passes[0].nodes_before)} → ${counted(steps.length)}`,
    "generated": counted(generated),
    "launches": counted(total(steps.map((step) => step.launches))),
    "work": inFlops(total(steps.map((step) => step.flops))),
    "peak memory": inBytes(data.peak_bytes),
    ...(isTimed && { "time": inTime(data.timing.seconds), "stock": inTime(data.timing.stock_seconds) }),
  };
  byId("subtitle").textContent = `mlx-kiln · target ${data.target} · precision ${data.precision}`;
  byId("figures").append(...Object.entries(figures).map(([name, value]) => (
    element("div", "", element("dd", "", value), element("dt", "", name))
  )));
}

function fillPasses() {
  const after = data.passes.map((pass) => pass.nodes_after);
  const counts = [data.passes[0].nodes_before, ...after, steps.length];
  byId("passes").append(...NAMES.map((name, index) => {
    const misses = data.passes[index - 1]?.declined.length;
    const idle = `${data.frames[index]}` === `${data.frames[index - 1]}`;
    const gauge = element("i", "");
    gauge.style.width = `${100 * counts[index] / largest(counts)}%`;
    const button = element(
      "button", idle ? "idle" : "",
      element("span", "", name, misses && element("span", "accent", " ●")),
      element("span", "dim", counted(counts[index])),
      element("span", "gauge", gauge),
    );
    if (misses) button.title = `Near misses: ${misses}`;
    return clickable(button, () => show(index));
  }));
}

const KEYS = {
  ArrowLeft: () => show(position - 1),
  ArrowRight: () => show(position + 1),
  ArrowUp: () => move(-1),
  ArrowDown: () => move(1),
  Escape: () => pick(null),
  n: nextChange,
  "/": () => byId("search").focus(),
};
addEventListener("keydown", (event) => {
  if (event.target === byId("search")) {
    if (event.key === "Enter") pick(following(matches()));
  } else if (KEYS[event.key] && !(event.altKey || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});
addEventListener("resize", draw);
list.addEventListener("scroll", drawRows);
byId("search").addEventListener("input", () => markItems(matches()));
clickable(byId("change"), nextChange);
clickable(byId("map"), (event) => centre(event.offsetY / list.clientHeight * view.count));

fillHeader();
fillPasses();
const linked = NAMES.indexOf(location.hash.slice(1));
show(linked < 0 ? PLAN : linked);
