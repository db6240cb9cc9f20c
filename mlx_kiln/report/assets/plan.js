const steps = data.steps.map((step, row) => (
  { ...step, row, sources: step.nodes, words: [step.variant, step.kind, ...step.ops] }
));
const isTimed = data.timing !== null;
const costOf = (step) => (isTimed ? step.timing?.seconds ?? 0 : step.bytes_moved);
const inCost = isTimed ? inTime : inBytes;

class PlanView {
  heading = "The plan";
  items = steps;
  count = steps.length;
  layout = isTimed ? "step timed" : "step";

  columns() {
    const titles = ["#", "step", "result", "variant", "work", "moved", "memory"];
    if (isTimed) titles.push("time");
    return element("div", this.layout, titles.map((title) => element("span", "", title)));
  }

  rows(first, last) {
    return element("div", "", steps.slice(first, last).map((step) => rowOf(step, this.layout, [
      element("span", "dim", `${step.row + 1}`),
      element(step.launches ? "b" : "span", step.launches ? "" : "dim", step.title),
      element("span", "dim", step.results.at(-1)),
      element("span", step.kind === "generated" ? "accent" : "dim", step.variant),
      element("span", "", step.flops && inFlops(step.flops)),
      element("span", "", step.bytes_moved && inBytes(step.bytes_moved)),
      element("span", "", inBytes(step.memory_bytes)),
      isTimed && element("span", "", step.timing && inTime(step.timing.seconds)),
    ])));
  }

  overview = planDetails;
  details = stepDetails;
}

// A bar for each step. Where several share a pixel, the highest stands for them all.
class Chart {
  constructor(id, title, valueOf, inItsUnits, floor = 0) {
    Object.assign(this, { canvas: byId(id), valueOf, floor });
    const caption = byId(`${id}-caption`);
    caption.textContent = title;
    this.canvas.onmouseleave = () => { caption.textContent = title; };
    this.canvas.onmousemove = (event) => {
      const step = this.stepAt(event);
      if (step) caption.textContent = `${step.row + 1}. ${step.title}: ${inItsUnits(valueOf(step))}`;
    };
    this.canvas.onclick = (event) => this.stepAt(event) && openStep(this.stepAt(event));
  }

  get bars() {
    return Math.min(steps.length, Math.floor(this.canvas.clientWidth));
  }

  highest(bar) {
    const [start, end] = [bar, bar + 1].map((x) => Math.ceil(x * steps.length / this.bars));
    return steps.slice(start, end).sort((a, b) => this.valueOf(b) - this.valueOf(a))[0];
  }

  stepAt(event) {
    return this.highest(Math.floor(event.offsetX / this.canvas.clientWidth * this.bars));
  }

  draw(picked) {
    const pen = penOf(this.canvas);
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = (height - 4) / (largest(steps.map(this.valueOf)) || 1);
    const [bars, pitch] = [this.bars, width / this.bars];
    const pickedAt = picked ? picked.row / steps.length * width : -width;
    pen.fillStyle = colour("picked");
    pen.fillRect(pickedAt - 2, 0, pitch + 3, height);
    const colours = { generated: colour("accent"), stock: colour("stock") };
    for (let bar = 0; bar < bars; bar++) {
      const step = this.highest(bar);
      pen.fillStyle = colours[step.kind];
      pen.fillRect(bar * pitch, height, pitch - (pitch > 4), -this.valueOf(step) * scale);
    }
    pen.globalAlpha = 0.6;
    pen.fillStyle = colour("page");
    pen.fillRect(0, height, width, -this.floor * scale);
    pen.fillStyle = colour("text");
    pen.fillRect(pickedAt - 2, 0, pitch + 3, 2);
  }
}

const charts = [
  new Chart(
    "memory",
    `Memory at each step. The peak is ${inBytes(data.peak_bytes)}; the pale band is weights`,
    (step) => step.memory_bytes, inBytes, data.weight_bytes,
  ),
  new Chart(
    "cost",
    `${isTimed ? "Measured time of" : "Bytes moved by"} each step: orange is generated, grey is stock`,
    costOf, inCost,
  ),
];
