// Tensors as numbers: an input from JSON, an output as text, and the 16-bit floats that JavaScript lacks.

import { make } from "./page-form.js";

/** @import { Input, Port, Tensor } from "./model.js" */
/** @import { View, Way } from "./page-types.js" */

/** The most elements that are written out, of an input or of an output. */
const SHOWN = 64;
/** The length of a symbolic axis in an input that the page makes up. */
const USUAL_LENGTH = 2;

export const count = (/** @type {number[]} */ shape) => shape.reduce((product, length) => product * length, 1);
export const isFloat = (/** @type {string} */ dtype) => dtype.includes("f");
export const signature = (/** @type {Port} */ { name, dtype, shape }) => `${name}: ${dtype}[${shape.join(", ")}]`;

/**
 * The number that the bits of an f16 or a bf16 stand for.
 * @param {string} dtype
 * @param {number} bits
 * @returns {number}
 */
function halfValue(dtype, bits) {
  const [width, bias] = dtype === "f16" ? [10, 15] : [7, 127];
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits & 0x7fff) >> width, (bits % 2 ** width) / 2 ** width];
  if (exponent > 2 * bias) return fraction ? NaN : sign * Infinity;
  return sign * (Math.sign(exponent) + fraction) * 2 ** (Math.max(exponent, 1) - bias);
}

/**
 * The bits of the nearest finite f16 or bf16, by bisection, since bits rise with magnitude.
 * @param {string} dtype
 * @param {number} value
 * @returns {number}
 */
function halfBits(dtype, value) {
  const miss = (/** @type {number} */ bits) => Math.abs(value) - halfValue(dtype, bits);
  let bits = 0;
  for (let bit = 1 << 14; bit; bit >>= 1) if (miss(bits | bit) >= 0) bits |= bit;
  return (-miss(bits + 1) < miss(bits) ? bits + 1 : bits) | (value < 0 ? 0x8000 : 0);
}

/**
 * An input for `port`. Along a batch axis, `numbers` are repeated.
 * @param {Port} port
 * @param {number[]} shape
 * @param {ArrayLike<number>} numbers
 * @returns {Input}
 */
export function filled({ dtype }, shape, numbers) {
  const data = Array.from({ length: count(shape) }, (_, index) => numbers[index % numbers.length]);
  return { shape, data: dtype.endsWith("f16") ? Uint16Array.from(data, (number) => halfBits(dtype, number)) : data };
}

/**
 * @param {Tensor} tensor
 * @param {number} length How many, from the first on.
 * @returns {number[]}
 */
export function valuesOf({ dtype, data }, length) {
  return Array.from({ length }, (_, index) => (dtype.endsWith("f16") ? halfValue(dtype, Number(data[index])) : Number(data[index])));
}

/**
 * An input from JSON: nested lists, or `{"shape": [...], "fill": N}`.
 * @param {Port} port
 * @param {string} text
 * @returns {Input}
 */
function parse(port, text) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`it is not JSON: ${error}`);
  }
  /** @type {number[]} */
  const shape = value?.shape ?? [];
  for (let list = value; Array.isArray(list); list = list[0]) shape.push(list.length);
  /** @type {(list: unknown, axis: number) => boolean} */
  const isEven = (list, axis) =>
    Array.isArray(list) ? list.length === shape[axis] && list.every((inner) => isEven(inner, axis + 1)) : axis === shape.length;
  if (!value?.shape && !isEven(value, 0)) throw new Error("its lists differ in length");
  const numbers = value?.shape ? [value.fill] : [value].flat(Infinity);
  if (numbers.some((number) => typeof number !== "number" && typeof number !== "boolean")) throw new Error("it must hold only numbers");
  return filled(port, shape, numbers.map(Number));
}

/**
 * @param {Port} port
 * @returns {Way}
 */
export function numbersWay(port) {
  const field = () => {
    const shape = port.shape.map((dim) => (typeof dim === "number" ? dim : USUAL_LENGTH));
    const isSmall = shape.every(Boolean) && count(shape) <= SHOWN;
    const nested = () => shape.reduceRight((inner, length) => Array(length).fill(inner), /** @type {unknown} */ (1));
    const box = make("textarea", { ariaLabel: port.name, value: JSON.stringify(isSmall ? nested() : { shape, fill: 1 }) });
    const picker = make("input", { type: "file", accept: ".json,application/json" });
    picker.onchange = async () => (box.value = (await picker.files?.[0]?.text()) ?? box.value);
    const hint = make("label", {}, make("small", {}, "Nested lists in JSON, typed here or from a file: "), picker);
    return { nodes: [box, hint], read: async () => parse(port, box.value) };
  };
  return { name: "numbers", isSuggested: true, field };
}

/**
 * All elements as nested lists in JSON, in which what is not finite is a string.
 * @param {Tensor} tensor
 * @returns {string}
 */
function toJson(tensor) {
  const { dtype, shape, data } = tensor;
  const spell = (/** @type {number} */ x) => (Number.isFinite(x) ? `${x}` : x > 0 ? '"inf"' : x < 0 ? '"-inf"' : '"NaN"');
  const words = isFloat(dtype) ? valuesOf(tensor, data.length).map(spell) : [...data].map(String);
  /** @type {(axis: number, row: number) => string} */
  const nest = (axis, row) =>
    axis === shape.length ? words[row] : `[${Array.from({ length: shape[axis] }, (_, index) => nest(axis + 1, row * shape[axis] + index))}]`;
  return nest(0, 0);
}

/**
 * @param {Tensor} tensor
 * @returns {View}
 */
export function numbersView(tensor) {
  const { dtype, data } = tensor;
  const draw = () => {
    const shown = isFloat(dtype) ? valuesOf(tensor, Math.min(data.length, SHOWN)).map((x) => Number(x.toPrecision(6))) : data.slice(0, SHOWN);
    const link = make("a", { href: "#", download: "output.json" }, "Save all as JSON");
    link.onclick = () => {
      URL.revokeObjectURL(link.href);
      link.href = URL.createObjectURL(new Blob([toJson(tensor)], { type: "application/json" }));
    };
    return make("div", {}, make("pre", {}, `${shown.join(", ")}${data.length > SHOWN ? ", …" : ""}`), link);
  };
  return { name: "numbers", isSuggested: true, draw };
}
