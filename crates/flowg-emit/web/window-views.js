// The widgets that show what a run gave.

import { contextOf, make, rounded, setText } from "./window-dom.js";
import { plot } from "./window-plots.js";

/** @import { Tensor } from "./model.js" */
/** @import { View, Widget } from "./window-types.js" */

/** The most of the screen's height that an image takes, in percent. */
const IMAGE_HEIGHT = 78;

/** @type {(tensor: Tensor) => number} */
const scalar = ({ data }) => Number(data[0]);

/** @type {(from: Uint8Array, channels: number, to: Uint32Array) => void} */
function toRgba(from, channels, to) {
  if (channels === 4) return new Uint8Array(to.buffer).set(from);
  const step = channels === 3 ? 1 : 0;
  for (let pixel = 0, at = 0; pixel < to.length; pixel++, at += channels) {
    to[pixel] = from[at] | (from[at + step] << 8) | (from[at + 2 * step] << 16) | 0xff000000;
  }
}

/** @type {(widget: Widget) => View} */
function pixels({ label }) {
  const [canvas, range] = [make("canvas", { className: "pixels", role: "img", ariaLabel: label }), make("small")];
  /** @type {ImageData | undefined} */
  let image;
  return {
    element: make("div", {}, canvas, range),
    show({ arrays: [{ shape, data }, ...ends] }) {
      const [height, width, channels = 1] = shape;
      if (image?.width !== width || image.height !== height) {
        Object.assign(canvas, { width, height }).style.maxWidth = `${(IMAGE_HEIGHT * width) / height}vh`;
        image = data.length ? new ImageData(width, height) : undefined;
      }
      if (image) {
        toRgba(/** @type {Uint8Array} */ (data), channels, new Uint32Array(image.data.buffer));
        contextOf(canvas).putImageData(image, 0, 0);
      }
      setText(range, ends.map((end, at) => `${["dark", "light"][at]} ${rounded(scalar(end))}`).join(" · "));
      canvas.dispatchEvent(new Event("frame"));
    },
  };
}

/** @type {Record<string, (widget: Widget) => View>} */
export const VIEWS = {
  image: pixels,
  heat_map: pixels,
  line: plot,
  scatter: plot,
  histogram: plot,

  text() {
    const element = make("pre");
    return { element, show: ({ texts }) => setText(element, texts[0][0]) };
  },

  table({ options }) {
    const head = make("tr", {}, ...options.names.map((/** @type {string} */ name) => make("th", {}, name)));
    const [body, rest] = [make("tbody"), make("small")];
    return {
      element: make("div", {}, make("table", {}, make("thead", {}, head), body), rest),
      show({ texts, arrays }) {
        const count = texts[0].length;
        while (body.rows.length > count) body.deleteRow(-1);
        for (let row = 0; row < count; row++) {
          const { cells } = body.rows[row] ?? body.appendChild(make("tr", {}, ...texts.map(() => make("td"))));
          texts.forEach((column, at) => setText(cells[at], column[row]));
        }
        setText(rest, scalar(arrays[0]) > count ? `${count} of ${scalar(arrays[0])} rows` : "");
      },
    };
  },

  gauge({ label, options: { low, high } }) {
    const meter = { role: "meter", ariaLabel: label, ariaValueMin: `${low}`, ariaValueMax: `${high}` };
    const canvas = make("canvas", { className: "dial", width: 320, height: 160, ...meter });
    const context = contextOf(canvas);
    /** @type {(share: number, colour: string) => void} */
    const arc = (share, colour) => {
      Object.assign(context, { strokeStyle: colour, lineWidth: 30 }).beginPath();
      context.arc(160, 160, 140, Math.PI, Math.PI * (1 + Math.min(Math.max(share, 0), 1)));
      context.stroke();
    };
    return {
      element: canvas,
      show({ arrays }) {
        const value = scalar(arrays[0]);
        context.clearRect(0, 0, canvas.width, canvas.height);
        arc(1, "#8884");
        arc((value - low) / (high - low), "#2f7fd0");
        Object.assign(context, { fillStyle: getComputedStyle(canvas).color, font: "44px system-ui, sans-serif", textAlign: "center" });
        context.fillText((canvas.ariaValueNow = Number.isInteger(value) ? `${value}` : rounded(value)), 160, 150, 220);
      },
    };
  },

  progress({ label }) {
    const element = make("progress", { ariaLabel: label });
    return {
      element,
      show: ({ arrays }) => (Number.isFinite(scalar(arrays[0])) ? void (element.value = scalar(arrays[0])) : element.removeAttribute("value")),
    };
  },
};
