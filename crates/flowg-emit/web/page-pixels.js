// Planes of pixels. They are resized here, since a browser's own filter is not the one that a model was trained with.

/** @import { Plane } from "./page-types.js" */

/** Pillow computes in fixed point. With its precision, a level that lies halfway is rounded as it is there. */
const [WEIGHT_BITS, LUMA_BITS] = [22, 16];
const fixedPoint = (/** @type {number} */ x, /** @type {number} */ bits) => Math.round(x * 2 ** bits) / 2 ** bits;
/** The shares of red, green and blue in ITU-R BT.601. */
const LUMA = [0.299, 0.587, 0.114].map((share) => fixedPoint(share, LUMA_BITS));

const sinc = (/** @type {number} */ x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/**
 * Each filter's weight at a distance below its radius. They are Pillow's, whose cubic is Keys's with a = -1/2.
 * @type {Record<string, { radius: number, weight: (distance: number) => number }>}
 */
const FILTERS = {
  bilinear: { radius: 1, weight: (x) => 1 - x },
  bicubic: { radius: 2, weight: (x) => (x < 1 ? 1.5 * x ** 3 - 2.5 * x ** 2 + 1 : -0.5 * x ** 3 + 2.5 * x ** 2 - 4 * x + 2) },
  lanczos: { radius: 3, weight: (x) => sinc(x) * sinc(x / 3) },
};
export const FILTER_NAMES = [...Object.keys(FILTERS), "nearest"];

/**
 * The pixels that make up the one at `place`, when a row of `from` becomes one of `to`.
 * @param {number} place
 * @param {number} from
 * @param {number} to
 * @param {string} filter
 * @returns {{ first: number, weights: number[] }}
 */
function taps(place, from, to, filter) {
  const centre = ((place + 0.5) * from) / to;
  if (filter === "nearest") return { first: Math.floor(centre), weights: [1] };
  // Widening the filter as the image shrinks is what prevents aliasing.
  const [{ radius, weight }, spread] = [FILTERS[filter], Math.max(from / to, 1)];
  const [first, end] = [Math.max(Math.round(centre - radius * spread), 0), Math.min(Math.round(centre + radius * spread), from)];
  const weights = Array.from({ length: end - first }, (_, tap) => weight(Math.min(Math.abs(first + tap + 0.5 - centre) / spread, radius)));
  const sum = weights.reduce((sum, weight) => sum + weight);
  return { first, weights: weights.map((weight) => fixedPoint(weight / sum, WEIGHT_BITS)) };
}

/**
 * Resizes each row to `length` and keeps `kept` pixels of its middle. The result is transposed, so twice does both axes.
 * @param {Plane} plane
 * @param {number} length
 * @param {number} kept
 * @param {string} filter
 * @returns {Plane}
 */
function resizeRows({ width, height, levels }, length, kept, filter) {
  const result = new Uint8ClampedArray(kept * height);
  for (let x = 0; x < kept; x++) {
    const { first, weights } = taps(x + Math.floor((length - kept) / 2), width, length, filter);
    for (let y = 0; y < height; y++) {
      let sum = 0;
      for (let tap = 0; tap < weights.length; tap++) sum += weights[tap] * levels[y * width + first + tap];
      result[x * height + y] = Math.round(sum);
    }
  }
  return { width: height, height: kept, levels: result };
}

/**
 * Resizes a plane, and cuts `width` by `height` pixels from its middle.
 * @param {Plane} plane
 * @param {{ width: number, height: number, kept: number, fit: string, filter: string }} wanted `kept` is the share of
 *   each side that the cut leaves. With the `fit` "crop" the plane keeps its proportions, and so loses more of one side.
 * @returns {Plane}
 */
export function fitted(plane, { width, height, kept, fit, filter }) {
  // A share such as 224 / 232 is not exact.
  let [wide, high] = [width, height].map((side) => Math.floor(side / kept + 1e-6));
  if (fit === "crop" && wide * plane.height < high * plane.width) wide = Math.floor((high * plane.width) / plane.height);
  else if (fit === "crop") high = Math.floor((wide * plane.height) / plane.width);
  return resizeRows(resizeRows(plane, wide, width, filter), high, height, filter);
}

/**
 * An image file, upright and on white: its red, green and blue, or its luma alone.
 * @param {File} file
 * @param {number} channels
 * @returns {Promise<Plane[]>}
 */
export async function decode(file, channels) {
  const bitmap = await createImageBitmap(file, { colorSpaceConversion: "none" }).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read`);
  });
  const { width, height } = bitmap;
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true }));
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  const { data } = context.getImageData(0, 0, width, height);
  // A canvas past the browser's limit stays clear, with no error.
  if (!data[3]) throw new Error(`${file.name} has ${width} by ${height} pixels, which is too many for this browser`);
  const luma = (/** @type {number} */ at) => Math.round(LUMA[0] * data[at] + LUMA[1] * data[at + 1] + LUMA[2] * data[at + 2]);
  return Array.from({ length: channels }, (_, channel) => {
    const levels = new Uint8ClampedArray(width * height);
    for (let pixel = 0; pixel < levels.length; pixel++) levels[pixel] = channels === 1 ? luma(4 * pixel) : data[4 * pixel + channel];
    return { width, height, levels };
  });
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Plane[]} planes One for grey, or three.
 */
export function paint(canvas, planes) {
  const { width, height } = planes[0];
  const image = new ImageData(width, height);
  for (let at = 0; at < image.data.length; at++) image.data[at] = at % 4 === 3 ? 255 : planes[(at % 4) % planes.length].levels[at >> 2];
  Object.assign(canvas, { width, height, hidden: false }).getContext("2d")?.putImageData(image, 0, 0);
}
