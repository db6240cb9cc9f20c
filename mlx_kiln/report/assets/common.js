const data = JSON.parse(document.getElementById("data").textContent);
const ROW_HEIGHT = 22;
const byId = (id) => document.getElementById(id);
const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const counted = (number) => number.toLocaleString("en");
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// Strings become text nodes. Nothing on this page parses a model's text as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

function clickable(made, action) {
  made.addEventListener("click", action);
  return made;
}

function inUnits(amount, base, units) {
  const power = units.findLastIndex((_, index) => index === 0 || amount >= base ** index);
  return `${(amount / base ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}
const inBytes = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const inFlops = (flops) => inUnits(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const inTime = (seconds) => inUnits(seconds * 1e6, 1000, ["µs", "ms", "s"]);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

// A cleared context that draws in CSS pixels.
function penOf(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return pen;
}
