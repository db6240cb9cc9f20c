// A graph is drawn like a commit history: a row for each node, and a lane for each live value.

const DOT_Y = 11;
const BELOW_ANY_ROW = 9999;
const LANES_WIDTH = 44;

class Wires {
  // The cells of one side, in order.
  constructor(cells) {
    this.spans = new Map(cells.map(({ item, row }) => [item.index, { item, row, end: row }]));
    for (const { item, row } of cells)
      for (const read of item.reads) this.spans.get(read).end = row;
    const busyUntil = [];
    for (const span of this.spans.values()) {
      const free = busyUntil.findIndex((end) => end <= span.row);
      span.lane = free < 0 ? busyUntil.length : free;
      busyUntil[span.lane] = span.end;
    }
    this.pitch = Math.min(9, LANES_WIDTH / busyUntil.length);
    this.width = 12 + busyUntil.length * this.pitch;
  }

  xOf(span) {
    return 9 + span.lane * this.pitch;
  }

  // A picture for each of some rows.
  pictures(first, last) {
    const live = [...this.spans.values()].filter(({ row, end }) => row < last && end >= first);
    return Array.from({ length: last - first }, (_, index) => this.picture(first + index, live));
  }

  picture(row, live) {
    const onward = live
      .filter((span) => span.row <= row && span.end > row)
      .map((span) => `M${this.xOf(span)} ${span.row === row ? DOT_Y : 0}V${BELOW_ANY_ROW}`);
    const own = live.find((span) => span.row === row);
    const inward = (own?.item.reads ?? []).map((read) => {
      const x = this.xOf(this.spans.get(read));
      return `M${x} 0C${x} ${DOT_Y - 4} ${x} ${DOT_Y} ${this.xOf(own)} ${DOT_Y}`;
    });
    return shape(
      "svg",
      { width: this.width },
      shape("path", { d: [...onward, ...inward].join("") }),
      own && shape("circle", { cx: this.xOf(own), cy: DOT_Y, r: 3 }),
    );
  }
}
