// The graph after a pass, beside the one before it. Level 0 is the model as it was imported.

class GraphView {
  constructor(level) {
    this.level = level;
    this.pass = data.passes[level - 1];
    this.heading = this.pass?.name ?? "The model as imported";
    const seen = new Set();
    this.rows = pairsAt(level).map(([before, after], row) => {
      const change = (name) => (level && before?.box !== after?.box ? name : "");
      // A node that was made into several strips stands beside each, as an echo after the first.
      const old = before && {
        item: before,
        level,
        row,
        isBefore: true,
        change: seen.has(before) ? "echo" : change("removed"),
      };
      const made = after && { item: after, level, row, change: change("added") };
      seen.add(before);
      return level ? [old, made] : [made];
    });
    this.cells = this.rows.flat().filter(Boolean);
    this.wires = (level ? [0, 1] : [0]).map(
      (side) =>
        new Wires(
          this.rows.map((cells) => cells[side]).filter((cell) => cell && cell.change !== "echo"),
        ),
    );
  }

  columns() {
    const { nodes_before: before, nodes_after: after } = this.pass ?? data.passes[0];
    const titles = this.pass
      ? [`Before: ${plural(before, "node")}`, `After: ${plural(after, "node")}`]
      : [plural(before, "node")];
    return element(
      "div",
      "sides",
      titles.map((title) => element("div", "", title)),
    );
  }

  rowElements(first, last, adopt) {
    const pictures = this.wires.map((wires) => wires.pictures(first, last));
    return this.rows.slice(first, last).map((cells, index) =>
      element(
        "div",
        "sides",
        cells.map((cell, side) => {
          const made = element("div", `node ${cell?.change ?? ""}`, pictures[side][index]);
          made.style.paddingLeft = `${this.wires[side].width + 2}px`;
          if (cell) adopt(cell, made).append(...fieldElements(this.fields(cell.item)));
          return made;
        }),
      ),
    );
  }

  fields({ box }) {
    return { title: box.title, variant: box.variant, result: box.types, name: box.sources.at(-1) };
  }

  overview() {
    return this.pass ? passDetails(this.pass) : importDetails();
  }
}
