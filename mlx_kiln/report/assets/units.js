// Numbers as text.

const counted = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${counted(number)} ${noun}${number === 1 ? "" : "s"}`;

function inUnits(amount, base, units) {
  const power = units.findLastIndex((_, index) => index === 0 || amount >= base ** index);
  return `${(amount / base ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

const inBytes = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const inFlops = (flops) => inUnits(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const inTime = (seconds) => inUnits(seconds * 1e6, 1000, ["µs", "ms", "s"]);
