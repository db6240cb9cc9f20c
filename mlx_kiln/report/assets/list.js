// The scrolling list. Rows wrap to any height, and are made a block at a time when near.
//
// A view has `rows`, each an array of cells, and `rowElements(first, last, adopt)`.
// A cell is an item in its place: { item, level, row, isBefore }.

const BLOCK_ROWS = 32;

// What a row shows is a text for each CSS class. Search reads the same texts.
function fieldElements(fields) {
  return Object.entries(fields).map(([className, text]) => element("span", className, text));
}

class RowList {
  elements = new Map();
  blocks = [];

  // `decorate` is called with each cell and its element, when made and on `redecorate`.
  constructor(box, decorate) {
    Object.assign(this, { box, decorate });
  }

  show(view) {
    const count = view.rows.length;
    this.view = view;
    this.elements.clear();
    this.blocks = Array.from({ length: Math.ceil(count / BLOCK_ROWS) }, (_, index) => {
      const block = element("div", "block");
      block.style.setProperty("--rows", Math.min(BLOCK_ROWS, count - index * BLOCK_ROWS));
      return block;
    });
    this.box.replaceChildren(...this.blocks);
    this.box.scrollTop = 0;
    this.fill(0);
    const rowHeight = this.blocks[0]?.offsetHeight / Math.min(BLOCK_ROWS, count);
    this.box.style.setProperty("--row-height", `${rowHeight || 0}px`);
  }

  // Shows other rows at the same scroll position, as when a layer is opened.
  replace(view) {
    const { first } = this.inSight;
    const offset = this.view.rows.length && this.offsetOf(first);
    this.show(view);
    if (first >= view.rows.length) return;
    this.scrollTo(first, 0);
    this.box.scrollTop -= offset;
  }

  fill(index) {
    const block = this.blocks[index];
    if (!block || block.hasChildNodes()) return;
    const first = index * BLOCK_ROWS;
    const last = Math.min(first + BLOCK_ROWS, this.view.rows.length);
    block.append(...this.view.rowElements(first, last, (cell, made) => this.adopt(cell, made)));
  }

  adopt(cell, made) {
    this.elements.set(cell, made);
    made.classList.add("cell");
    made.role = "option";
    this.decorate(cell, made);
    return made;
  }

  redecorate() {
    for (const [cell, made] of this.elements) this.decorate(cell, made);
  }

  // Fills the blocks about this one. Those above it change height, which must not move it.
  fillAround(index = this.blockAt(this.box.scrollTop)) {
    if (!this.blocks.length) return;
    const { scrollTop } = this.box;
    const top = this.blocks[index].offsetTop;
    for (let above = 1; above <= 2; above++) this.fill(index - above);
    const shift = this.blocks[index].offsetTop - top;
    const reach = this.blocks[index].offsetTop + 2 * this.box.clientHeight;
    for (let next = index; next <= index + 1 || this.blocks[next]?.offsetTop < reach; next++) {
      this.fill(next);
    }
    if (shift) this.box.scrollTop = scrollTop + shift;
  }

  blockAt(y) {
    return Math.max(
      this.blocks.findLastIndex((block) => block.offsetTop <= y),
      0,
    );
  }

  rowAt(y) {
    const index = this.blockAt(y);
    const rows = [...(this.blocks[index]?.children ?? [])];
    return (
      index * BLOCK_ROWS +
      Math.max(
        rows.findLastIndex((row) => row.offsetTop <= y),
        0,
      )
    );
  }

  get inSight() {
    const { scrollTop, clientHeight } = this.box;
    return { first: this.rowAt(scrollTop + 1), last: this.rowAt(scrollTop + clientHeight - 1) };
  }

  rowElement(row) {
    const index = Math.floor(row / BLOCK_ROWS);
    this.fill(index);
    return this.blocks[index].children[row % BLOCK_ROWS];
  }

  offsetOf(row) {
    return this.rowElement(row).offsetTop - this.box.scrollTop;
  }

  // Scrolls a row to so many pixels from the top, or as near as keeps all of it in sight.
  scrollTo(row, offset = this.box.clientHeight / 2) {
    this.fillAround(Math.floor(row / BLOCK_ROWS));
    const { offsetTop, offsetHeight } = this.rowElement(row);
    const room = Math.max(this.box.clientHeight - offsetHeight, 0);
    this.box.scrollTop = offsetTop - clamped(offset, 0, room);
  }

  reveal(row) {
    const { first, last } = this.inSight;
    this.scrollTo(row, row >= first - 1 && row <= last + 1 ? this.offsetOf(row) : undefined);
  }
}
