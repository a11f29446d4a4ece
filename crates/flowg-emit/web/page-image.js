// Images as inputs and as outputs.

import { Settings, element, fail, make } from "./page-form.js";
import { count, filled, isFloat, valuesOf } from "./page-numbers.js";
import { FILTER_NAMES, decode, fitted, paint } from "./page-pixels.js";

/** @import { Port, Tensor } from "./model.js" */
/** @import { Field, Page, Plane, View, Way } from "./page-types.js" */
/** @typedef {{ name: string, channels: number, channelAxis?: number, heightAxis: number, isClear: boolean }} Layout */

const IMAGE_NAME = /image|img|pixel|photo|picture/i;
/** A shorter axis is not taken for the side of an image. */
const LEAST_SIDE = 8;
const MOST_SIDE = 8192;
/** The longer side of an image whose size the model leaves free, until the user gives another. */
const USUAL_SIDE = 512;
const IMAGENET = { classes: 1000, mean: [0.485, 0.456, 0.406], deviation: [0.229, 0.224, 0.225] };
/** The usual values of black and white in an output, and by what share of such a range a model may miss it. */
const RANGES = [[0, 1], [-1, 1], [0, 255]];
const OVERSHOOT = 0.25;

/**
 * The ways to read a shape as an image. One is clear if few other things have such a shape.
 * @param {(number | string)[]} shape
 * @param {boolean} isNamed Whether the name is an image's, which lets the channels be a symbol.
 * @returns {Layout[]}
 */
function layouts(shape, isNamed) {
  const rank = shape.length;
  const hasSides = (/** @type {number} */ axis) => [shape[axis], shape[axis + 1]].every((dim) => typeof dim === "string" || dim >= LEAST_SIDE);
  /** @type {Layout[]} */
  const found = [];
  const orders = /** @type {const} */ ([["first", rank - 3, rank - 2], ["last", rank - 1, rank - 3]]);
  for (const [order, channelAxis, heightAxis] of rank === 3 || rank === 4 ? orders : []) {
    const isFree = isNamed && order === "first" && rank === 4 && typeof shape[channelAxis] === "string" && ![1, 3].includes(Number(shape[3]));
    const channels = isFree ? 3 : shape[channelAxis];
    if ((channels === 1 || channels === 3) && hasSides(heightAxis)) {
      found.push({ name: `image, channels ${order}`, channels, channelAxis, heightAxis, isClear: isNamed || rank === 4 || channels === 3 });
    }
  }
  if (!found.length && (rank === 2 || rank === 3) && hasSides(rank - 2) && (isNamed || typeof shape[rank - 2] === "number")) {
    found.push({ name: "grey image", channels: 1, heightAxis: rank - 2, isClear: isNamed });
  }
  return found;
}

/**
 * Where a channel's value for a pixel lies among the elements of one image.
 * @param {Layout} layout
 * @param {number} pixels
 * @returns {(channel: number, pixel: number) => number}
 */
function placer({ channels, channelAxis = 0, heightAxis }, pixels) {
  return channelAxis > heightAxis ? (channel, pixel) => pixel * channels + channel : (channel, pixel) => channel * pixels + pixel;
}

/**
 * @param {Settings} settings
 * @param {Port} port
 * @param {Layout} layout
 * @param {Port[]} outputs
 * @param {Page} page
 */
function addSettings(settings, { dtype, shape }, { channels, channelAxis, heightAxis }, outputs, { stated }) {
  if (typeof shape[heightAxis + 1] === "string") settings.add("width", "Width", USUAL_SIDE);
  if (typeof shape[heightAxis] === "string") settings.add("height", "Height", USUAL_SIDE);
  settings.add("fit", "Other proportions", "stretch", ["stretch", "crop"]);
  settings.add("kept", "Share of each side kept", 1);
  settings.add("filter", "Filter", "bilinear", FILTER_NAMES);
  if (channels === 3) settings.add("order", "Channels", "RGB", ["RGB", "BGR"]);
  if (!isFloat(dtype)) return;
  const isImageNet = channels === 3 && channelAxis === 1 && outputs.some(({ shape }) => shape[1] === IMAGENET.classes);
  const hasMeanOfBytes = [stated.mean?.value].flat().some((mean) => Number(mean) > 1);
  settings.add("white", "Value of white", hasMeanOfBytes ? 255 : 1);
  settings.add("mean", "Then subtract the mean", isImageNet ? IMAGENET.mean : 0);
  settings.add("deviation", "Then divide by", isImageNet ? IMAGENET.deviation : 1);
}

/**
 * The elements of one image.
 * @param {Plane[]} planes
 * @param {Port} port
 * @param {Layout} layout
 * @param {Settings} settings
 * @returns {Float64Array}
 */
function normalized(planes, { dtype }, layout, settings) {
  const [white] = isFloat(dtype) ? settings.numbers("white", 1, "a number above 0", (x) => x > 0) : [255];
  const mean = isFloat(dtype) ? settings.numbers("mean", planes.length, "a number", () => true) : [0, 0, 0];
  const deviation = isFloat(dtype) ? settings.numbers("deviation", planes.length, "a number above 0", (x) => x > 0) : [1, 1, 1];
  const pixels = planes[0].levels.length;
  const [values, place] = [new Float64Array(planes.length * pixels), placer(layout, pixels)];
  (settings.text("order") === "BGR" ? planes.toReversed() : planes).forEach(({ levels }, channel) => {
    levels.forEach((level, pixel) => (values[place(channel, pixel)] = ((level * white) / 255 - mean[channel]) / deviation[channel]));
  });
  return values;
}

/**
 * @param {Port} port
 * @param {Layout} layout
 * @param {Port[]} outputs
 * @param {Page} page
 * @returns {Field}
 */
function imageField(port, layout, outputs, page) {
  const { channels, channelAxis, heightAxis } = layout;
  const picker = make("input", { type: "file", accept: "image/*", ariaLabel: port.name });
  const preview = make("canvas", { hidden: true, title: "What the model is given" });
  const refresh = () => {
    element("error").textContent = "";
    if (picker.files?.length) prepare().catch(fail);
  };
  const settings = new Settings(page, refresh);
  addSettings(settings, port, layout, outputs, page);
  picker.onchange = refresh;

  /** @type {(key: string, axis: number) => number} */
  const side = (key, axis) => {
    const [dim, isSide] = [port.shape[axis], (/** @type {number} */ x) => Number.isInteger(x) && x >= 1 && x <= MOST_SIDE];
    return typeof dim === "number" ? dim : settings.numbers(key, 1, `a whole number from 1 to ${MOST_SIDE}`, isSide)[0];
  };

  /** @returns {Promise<Plane[]>} */
  async function prepare() {
    if (!picker.files?.length) throw new Error("choose an image");
    preview.hidden = true;
    const whole = await decode(picker.files[0], channels);
    const shrink = Math.min(1, USUAL_SIDE / Math.max(whole[0].width, whole[0].height));
    settings.assume("width", Math.max(1, Math.round(whole[0].width * shrink)));
    settings.assume("height", Math.max(1, Math.round(whole[0].height * shrink)));
    const [kept] = settings.numbers("kept", 1, "a number from 0.1 to 1", (x) => x >= 0.1 && x <= 1);
    const size = { width: side("width", heightAxis + 1), height: side("height", heightAxis) };
    const planes = whole.map((plane) => fitted(plane, { ...size, kept, fit: settings.text("fit"), filter: settings.text("filter") }));
    paint(preview, planes);
    return planes;
  }

  async function read() {
    const planes = await prepare();
    const shape = port.shape.map((dim, axis) => (axis === channelAxis ? channels : typeof dim === "number" ? dim : 1));
    shape.splice(heightAxis, 2, planes[0].height, planes[0].width);
    return filled(port, shape, normalized(planes, port, layout, settings));
  }

  return { nodes: [picker, preview, settings.node], read };
}

/**
 * @param {Port} port
 * @param {Port[]} outputs
 * @param {Page} page
 * @returns {Way[]}
 */
export function imageWays(port, outputs, page) {
  const isNamed = IMAGE_NAME.test(port.name);
  if (!isFloat(port.dtype) && port.dtype !== "u8" && !isNamed) return [];
  return layouts(port.shape, isNamed).map((layout) => ({ name: layout.name, isSuggested: layout.isClear, field: () => imageField(port, layout, outputs, page) }));
}

/**
 * The first image of a tensor, with a menu of the values that stand for black and white.
 * @param {Tensor} tensor
 * @param {Layout} layout
 * @returns {Node}
 */
function drawImage(tensor, layout) {
  const [height, width] = tensor.shape.slice(layout.heightAxis);
  const [values, place] = [valuesOf(tensor, layout.channels * height * width), placer(layout, height * width)];
  const finite = values.filter(Number.isFinite);
  const [least, most] = [finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity)];
  const ranges = [...RANGES, [least, most]];
  const holds = (/** @type {number[]} */ [black, white]) =>
    least >= black - OVERSHOOT * (white - black) && most <= white + OVERSHOOT * (white - black) && most - least >= (white - black) / 16;

  const canvas = make("canvas", { role: "img", ariaLabel: "The output as an image" });
  const menu = make("select", {}, ...ranges.map((range) => new Option(range.map((x) => Number(x.toPrecision(4))).join(" to "))));
  const show = () => {
    const [black, white] = ranges[menu.selectedIndex];
    const plane = (/** @type {number} */ channel) => {
      const levels = new Uint8ClampedArray(width * height).map((_, pixel) => (255 * (values[place(channel, pixel)] - black)) / (white - black));
      return { width, height, levels };
    };
    paint(canvas, Array.from({ length: layout.channels }, (_, channel) => plane(channel)));
  };
  Object.assign(menu, { selectedIndex: tensor.dtype === "u8" && most > 1 ? 2 : Math.max(ranges.findIndex(holds), 0), onchange: show });
  show();
  const images = count(tensor.shape) / values.length;
  const caption = `${images > 1 ? `The first of ${images}. ` : ""}Black to white, as the values suggest: `;
  return make("div", {}, make("label", {}, make("small", {}, caption), menu), canvas);
}

/**
 * @param {string} name
 * @param {Tensor} tensor
 * @returns {View[]}
 */
export function imageViews(name, tensor) {
  const isNamed = (IMAGE_NAME.test(name) || /mask|depth|alpha|matte/i.test(name)) && !/embed|feature|hidden/i.test(name);
  return (tensor.data.length ? layouts(tensor.shape, isNamed) : []).map((layout) => ({
    name: layout.name,
    isSuggested: layout.isClear,
    draw: () => drawImage(tensor, layout),
  }));
}
