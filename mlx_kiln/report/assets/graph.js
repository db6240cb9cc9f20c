// A graph is drawn like a commit history: a row for each node, and a lane for each live value.

function laidOut(frame) {
  const nodes = frame.map(([number, ...reads], index) => (
    { number, box: data.boxes[number], reads, index, lastReader: index }
  ));
  for (const node of nodes) for (const read of node.reads) nodes[read].lastReader = node.index;
  const busyUntil = [];
  for (const node of nodes) {
    const free = busyUntil.findIndex((index) => index <= node.index);
    node.lane = free < 0 ? busyUntil.length : free;
    busyUntil[node.lane] = node.lastReader;
  }
  const laneWidth = Math.min(10, 90 / busyUntil.length);
  for (const node of nodes) node.x = 12 + node.lane * laneWidth;
  return { nodes, indent: 16 + busyUntil.length * laneWidth };
}

// The most [before, after] pairs that keep their order, of nodes that end at one source node.
function counterparts(before, after) {
  const standing = new Map();
  for (const node of before) for (const name of node.box.sources) standing.set(name, node.index);
  const same = grouped(before, (node) => node.number);
  const ends = [];
  for (const node of after.filter((each) => each.box.sources.length)) {
    const known = node.box.sources.filter((name) => standing.has(name));
    const twin = same.get(node.number)?.shift();
    if (!twin && !known.length) continue;
    const index = twin ? twin.index : largest(known.map((name) => standing.get(name)));
    let [low, high] = [0, ends.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (ends[middle].pair[0] < index) low = middle + 1;
      else high = middle;
    }
    ends[low] = { pair: [index, node.index], previous: ends[low - 1] };
  }
  const pairs = [];
  for (let link = ends.at(-1); link; link = link.previous) pairs.push(link.pair);
  return pairs.reverse();
}

// Gives each node a row, with counterparts side by side, and returns the number of rows.
function align(before, after) {
  let [row, left, right] = [0, 0, 0];
  const ends = [before.length, after.length];
  for (const [leftEnd, rightEnd] of [...counterparts(before, after), ends]) {
    for (; left < leftEnd || right < rightEnd; row++) {
      const paired = left < leftEnd && right < rightEnd;
      const alike = paired && before[left].number === after[right].number;
      const excess = leftEnd - left - (rightEnd - right);
      if (alike || excess >= 0) before[left++].row = row;
      if (alike || excess <= 0) after[right++].row = row;
    }
    if (leftEnd < before.length) before[left++].row = after[right++].row = row++;
  }
  return row;
}

// Marks the nodes that have no equal among the others, looking first in the same row.
function markUnmatched(nodes, others, change) {
  const beside = new Map(others.map((node) => [node.row, node.number]));
  const spare = grouped(others, (node) => node.number);
  const moved = [];
  for (const node of nodes) {
    if (beside.get(node.row) === node.number) spare.get(node.number).pop();
    else moved.push(node);
  }
  for (const node of moved) if (!spare.get(node.number)?.pop()) node.change = change;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function wires({ nodes, indent }, first, last) {
  const y = (row) => (Math.min(Math.max(row, first - 2), last + 2) - first + 0.5) * ROW_HEIGHT;
  const picture = shape("svg", { width: indent, height: (last - first) * ROW_HEIGHT });
  let path = "";
  for (const node of nodes) {
    const end = nodes[node.lastReader].row;
    if (end < first || node.row > last) continue;
    if (end > node.row) path += `M${node.x} ${y(node.row)}V${y(end - 1)}`;
    if (node.row < first) continue;
    const [top, bottom] = [y(node.row - 1), y(node.row)];
    for (const { x } of node.reads.map((read) => nodes[read])) {
      path += `M${x} ${top}C${x} ${bottom - 4} ${x} ${bottom} ${node.x} ${bottom}`;
    }
    picture.append(shape("circle", { cx: node.x, cy: bottom, r: 3, class: node.change ?? "" }));
  }
  picture.prepend(shape("path", { d: path }));
  return picture;
}

// The graph after a pass, beside the one before it. Frame 0 is the model as it was imported.
class GraphView {
  constructor(frame) {
    this.pass = data.passes[frame - 1];
    this.sides = data.frames.slice(Math.max(frame - 1, 0), frame + 1).map(laidOut);
    const [before, after] = this.sides.map((side) => side.nodes);
    this.count = align(before, after ?? []);
    if (after) {
      markUnmatched(before, after, "removed");
      markUnmatched(after, before, "added");
    }
    this.items = this.sides.flatMap((side) => side.nodes);
    for (const node of this.items) {
      node.sources = node.box.sources;
      node.words = [node.box.variant, node.box.op, ...node.box.lines];
    }
    // Once passes only choose variants, a node is the step that it will be.
    const work = (box) => JSON.stringify([box.lines, box.types, box.sources]);
    for (const step of steps.filter(({ node }) => node !== null && after?.[node])) {
      const final = data.boxes[data.frames.at(-1)[step.node][0]];
      if (work(after[step.node].box) === work(final)) after[step.node].step = step;
    }
  }

  get heading() {
    return this.pass?.name ?? "The model as imported";
  }

  columns() {
    const { nodes_before: before, nodes_after: after } = this.pass ?? data.passes[0];
    const titles = this.pass
      ? [`Before: ${counted(before)} nodes`, `After: ${counted(after)} nodes`]
      : [`${counted(before)} nodes`];
    return element("div", "sides", titles.map((title) => element("div", "", title)));
  }

  rows(first, last) {
    return element("div", "sides", this.sides.map((side) => {
      const rows = Array.from({ length: last - first }, () => element("div", "gap"));
      for (const node of side.nodes.filter(({ row }) => row >= first && row < last)) {
        const made = rowOf(node, `node ${node.change ?? ""}`, [
          element("b", "", node.box.title),
          node.box.variant && element("span", "accent", node.box.variant),
          element("span", "dim", node.box.types),
          element("span", "dim name", element("bdi", "", node.sources.at(-1))),
        ]);
        made.style.paddingLeft = `${side.indent}px`;
        rows[node.row - first] = made;
      }
      return element("div", "", rows, wires(side, first, last));
    }));
  }

  overview() {
    return this.pass ? passDetails(this.pass) : importDetails(this.items);
  }

  details(node) {
    return node.step ? stepDetails(node.step) : nodeDetails(node.box);
  }
}
