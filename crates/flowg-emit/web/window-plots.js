// Line plots, scatter plots and histograms, on a canvas with axes.

import { contextOf, make, rounded } from "./window-dom.js";

/** @import { Content, View, Widget } from "./window-types.js" */
/** @typedef {Float32Array | Float64Array} Floats */
/** @typedef {(value: number) => number} Scale */
/** @typedef {(context: CanvasRenderingContext2D, x: Floats, y: Floats, across: Scale, up: Scale) => void} Marks */

const COLOURS = ["#2f7fd0", "#e8772e", "#2fa36b", "#d04a6a", "#8d68cf", "#a8892a"];
const MARGIN = { left: 58, right: 16, top: 8, bottom: 22 };

/**
 * The range of the finite values and of `also`, which has some width.
 * @type {(values: Floats, also?: number) => [number, number]}
 */
function range(values, also) {
  let [low, high] = [also ?? Infinity, also ?? -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  if (low > high) return [0, 1];
  return low < high ? [low, high] : [low - (Math.abs(low) || 1) / 2, high + (Math.abs(low) || 1) / 2];
}

/**
 * At most about `count` round numbers in a range, each with its label.
 * @type {(range: [number, number], count: number) => [number, string][]}
 */
function ticks([low, high], count) {
  const least = (high - low) / Math.max(count, 2);
  const step = [1, 2, 5, 10].map((unit) => unit * 10 ** Math.floor(Math.log10(least))).find((step) => step >= least) ?? least;
  const first = Math.ceil(low / step);
  const values = Array.from({ length: Math.min(Math.floor(high / step) - first + 1, 50) }, (_, at) => (first + at) * step);
  return values.map((value) => [value, rounded(value, 12)]);
}

/** @type {Record<string, Marks>} */
const MARKS = {
  line(context, x, y, across, up) {
    context.beginPath();
    let isDown = false;
    y.forEach((value, at) => {
      const isFinite = Number.isFinite(value) && Number.isFinite(x[at]);
      if (isFinite && !isDown) context.moveTo(across(x[at]), up(value));
      if (isFinite) context.lineTo(across(x[at]) + 0.01, up(value));
      isDown = isFinite;
    });
    context.stroke();
  },
  scatter: (context, x, y, across, up) => y.forEach((value, at) => context.fillRect(across(x[at]) - 1.5, up(value) - 1.5, 3, 3)),
  histogram: (context, edges, counts, across, up) =>
    counts.forEach((count, at) => {
      const width = across(edges[at + 1]) - across(edges[at]);
      context.fillRect(across(edges[at]), up(count), Math.max(width - 1, width / 2), up(0) - up(count));
    }),
};

/** @type {(canvas: HTMLCanvasElement, widget: Widget, content: Content) => void} */
function draw(canvas, { kind, label }, { arrays }) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const [x, y] = arrays.map(({ data }) => (data instanceof Float32Array ? data : Float64Array.from(/** @type {ArrayLike<number | bigint>} */ (data), Number)));
  const [xs, ys] = [range(x), range(y, kind === "histogram" ? 0 : undefined)];
  canvas.ariaLabel = `${label}: x from ${xs.map((end) => rounded(end)).join(" to ")}, y from ${ys.map((end) => rounded(end)).join(" to ")}`;
  if (!width) return;
  Object.assign(canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
  const [context, right, bottom] = [contextOf(canvas), width - MARGIN.right, height - MARGIN.bottom];
  /** @type {(range: number[], from: number, to: number) => Scale} */
  const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const [across, up] = [scale(xs, MARGIN.left, right), scale(ys, bottom, MARGIN.top)];
  context.scale(devicePixelRatio, devicePixelRatio);

  const [acrossTicks, upTicks] = [ticks(xs, width / 80), ticks(ys, height / 36)];
  context.fillStyle = "#8883";
  for (const [value] of acrossTicks) context.fillRect(Math.round(across(value)), MARGIN.top, 1, bottom - MARGIN.top);
  for (const [value] of upTicks) context.fillRect(MARGIN.left, Math.round(up(value)), right - MARGIN.left, 1);
  Object.assign(context, { fillStyle: "#888", font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "center" });
  for (const [value, text] of acrossTicks) context.fillText(text, across(value), bottom + 13);
  context.textAlign = "right";
  for (const [value, text] of upTicks) context.fillText(text, MARGIN.left - 6, up(value), MARGIN.left - 8);

  const length = arrays[1].shape.at(-1) ?? 0;
  for (let line = 0; line * length < y.length; line++) {
    const colour = COLOURS[line % COLOURS.length];
    Object.assign(context, { fillStyle: colour, strokeStyle: colour, lineWidth: 1.5, lineCap: "round", lineJoin: "round" });
    MARKS[kind](context, x, y.subarray(line * length, (line + 1) * length), across, up);
  }
}

/** @type {(widget: Widget) => View} */
export function plot(widget) {
  const [canvas, legend] = [make("canvas", { className: "plot", role: "img" }), make("small")];
  for (const [at, name] of (widget.options?.names ?? []).entries()) {
    legend.appendChild(make("span", {}, `● ${name} `)).style.color = COLOURS[at % COLOURS.length];
  }
  /** @type {Content | undefined} */
  let latest;
  new ResizeObserver(() => latest && draw(canvas, widget, latest)).observe(canvas);
  return { element: make("div", {}, canvas, legend), show: (content) => draw(canvas, widget, (latest = content)) };
}
