// All that is selected lives in the address, as in #fuse?at=plan.6&find=conv.
//
//   view    the layers, or the level that is open
//   open    the layers that show what they hold
//   at      the row that was picked, in whichever view that was; other views follow it
//   find    the text that is searched for
//   mark    the op or variant whose rows are marked
//   kernel  the kernel that fills the window

const NOTHING_SELECTED = { at: "", open: "", find: "", mark: "", kernel: "" };
let state;

function parsed(hash) {
  const [view, query] = hash.slice(1).split("?", 2);
  const given = new URLSearchParams(query);
  const fields = Object.keys(NOTHING_SELECTED).map((key) => [key, given.get(key) ?? ""]);
  return { view: VIEWS.includes(view) ? view : VIEWS[0], ...Object.fromEntries(fields) };
}

// The address of the present state with some changes.
function addressOf(changes) {
  const { view, ...fields } = { ...state, ...changes };
  const query = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return `#${view}${query && "?"}${query}`;
}

// Shows a state without recording it. Browsers ignore an address that changes too often.
function preview(changes, how) {
  state = { ...state, ...changes };
  render(how);
}

function record(method = "pushState") {
  if (addressOf(parsed(location.hash)) !== addressOf({})) history[method](null, "", addressOf({}));
}

function go(changes) {
  preview(changes);
  record();
}

function link(changes, ...children) {
  return Object.assign(element("a", "", children), { href: addressOf(changes) });
}

// A place is a level and a row, counted from 1, and perhaps the side: plan.6, or fuse.12.before.
// A layer's is its number: layers.2.
function placeOf({ item, level, row, isBefore }) {
  if (item?.isLayer) return `layers.${item.index + 1}`;
  if (item?.level === PLAN) return `plan.${item.index + 1}`;
  return `${LEVELS[level]}.${row + 1}${isBefore ? ".before" : ""}`;
}

function placeOfItem(item) {
  const { level } = item;
  return placeOf({ item, level, row: level < PLAN && rowsAt(level).get(item)[0] });
}

function itemAt(place) {
  const [name, number, side] = place.split(".");
  if (name === "layers") return layers.all[number - 1];
  const level = LEVELS.indexOf(name);
  return level < 0 ? undefined : pairsAt(level)[number - 1]?.[side === "before" ? 0 : 1];
}

// A step is shown among the layers if they are open, and otherwise in the plan.
function selecting(item) {
  return {
    view: item.isLayer || state.view === "layers" ? "layers" : "plan",
    at: placeOfItem(item),
  };
}
