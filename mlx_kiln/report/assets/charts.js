// The charts under the list, and the map beside it.

// A bar for each step. Where several share a pixel, the highest stands for them all.
class Chart {
  constructor(id, title, { key, format }, floor = 0) {
    Object.assign(this, { canvas: byId(id), key, floor });
    const readout = byId(`${id}-readout`);
    byId(`${id}-caption`).textContent = title;
    this.canvas.onmousemove = (event) => {
      const step = this.stepAt(event);
      readout.textContent = step
        ? `${stepName(step)} (${whereText(step)}): ${format(step[key])}`
        : "";
    };
    this.canvas.onmouseleave = () => readout.replaceChildren();
    this.canvas.onclick = (event) => this.stepAt(event) && go(selecting(this.stepAt(event)));
  }

  get bars() {
    return Math.min(steps.length, Math.floor(this.canvas.clientWidth));
  }

  highest(bar, bars) {
    const [start, end] = [bar, bar + 1].map((x) => Math.ceil((x * steps.length) / bars));
    return steps.slice(start, end).sort((a, b) => b[this.key] - a[this.key])[0];
  }

  stepAt(event) {
    return this.highest(
      Math.floor((event.offsetX / this.canvas.clientWidth) * this.bars),
      this.bars,
    );
  }

  draw(picked) {
    const pen = penOf(this.canvas);
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = (height - 4) / (largest(steps.map((step) => step[this.key])) || 1);
    const [bars, pitch] = [this.bars, width / this.bars];
    const pickedAt = picked ? (picked.index / steps.length) * width : -2 * width;
    pen.fillStyle = colour("picked");
    pen.fillRect(pickedAt - 2, 0, pitch + 3, height);
    const colours = { generated: colour("accent"), stock: colour("stock") };
    for (let bar = 0; bar < bars; bar++) {
      const step = this.highest(bar, bars);
      pen.fillStyle = colours[step.kind];
      pen.fillRect(bar * pitch, height, pitch - (pitch > 4), -step[this.key] * scale);
    }
    pen.globalAlpha = 0.6;
    pen.fillStyle = colour("page");
    pen.fillRect(0, height, width, -this.floor * scale);
    pen.fillStyle = colour("text");
    pen.fillRect(pickedAt - 2, 0, pitch + 3, 2);
  }
}

function makeCharts() {
  const [time, , memory] = COSTS;
  const legend = "orange is generated, grey is stock";
  return [
    new Chart("time", `${isTimed ? "Measured" : "Modelled"} time by step; ${legend}`, time),
    new Chart("memory", "Memory by step; the pale band is weights", memory, data.weight_bytes),
  ];
}

// Where in the whole list the changed and marked rows are, and which are in sight.
function drawMap(canvas, view, marked, { first, last }) {
  const pen = penOf(canvas);
  const { clientWidth: width, clientHeight: height } = canvas;
  const scale = height / view.rows.length;
  const layer = (name, cells, x, breadth, least) => {
    pen.fillStyle = colour(name);
    for (const { row } of cells) pen.fillRect(x, row * scale, breadth, Math.max(scale, least));
  };
  layer(
    "removed",
    view.cells.filter((cell) => cell.change === "removed"),
    0,
    width / 2,
    0,
  );
  layer(
    "added",
    view.cells.filter((cell) => cell.change === "added"),
    width / 2,
    width / 2,
    0,
  );
  layer("accent", marked, 0, width, 2);
  pen.strokeStyle = colour("text");
  pen.strokeRect(0.5, first * scale + 0.5, width - 1, Math.max((last + 1 - first) * scale - 1, 2));
}
