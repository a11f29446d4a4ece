// The plan's sizes: integers, names, + - * / (which rounds down), parentheses, min and max.

/** @import { Dim, Entry, Manifest, Sizes, Steering } from "./plan.js" */

/** The regions of a plan's buffers that hold state. */
export const STATE_REGIONS = ["globals", "control", "metrics"];

/**
 * The value of an expression. It is parsed, never run as code, and computed exactly.
 * @param {Dim} dim
 * @param {Sizes} sizes
 * @returns {number}
 */
export function evaluate(dim, sizes) {
  if (typeof dim === "number") return dim;
  const words = (dim.match(/\w+|\S/g) ?? []).reverse();
  const eat = (/** @type {string} */ word) => words.at(-1) === word && words.pop() !== undefined;

  /** @returns {bigint} */
  function factor() {
    if (eat("-")) return -factor();
    const word = words.pop() ?? "";
    if (word === "(" || ((word === "min" || word === "max") && eat("("))) {
      const a = sum();
      const b = eat(",") ? sum() : a;
      eat(")");
      return a < b === (word === "min") ? a : b;
    }
    const value = /^\d/.test(word) ? word : sizes.get(word);
    if (value === undefined) throw new Error(`no input gives the size ${word}; pass it to load in "sizes"`);
    return BigInt(value);
  }

  /** @returns {bigint} */
  function product() {
    for (let value = factor(); ; ) {
      if (eat("*")) value *= factor();
      else if (eat("/")) {
        const divisor = factor();
        value = value / divisor - (value % divisor !== 0n && value < 0n !== divisor < 0n ? 1n : 0n);
      } else return value;
    }
  }

  /** @returns {bigint} */
  function sum() {
    for (let value = product(); ; ) {
      if (eat("+")) value += product();
      else if (eat("-")) value -= product();
      else return value;
    }
  }

  return Number(sum());
}

/**
 * The value of an expression, which must lie between 0 and `most`.
 * @param {Dim} dim
 * @param {Sizes} sizes
 * @param {number} most
 * @param {string} owner
 * @returns {number}
 */
export function within(dim, sizes, most, owner) {
  const value = evaluate(dim, sizes);
  if (value >= 0 && value <= most) return value;
  throw new RangeError(`${JSON.stringify(owner)} needs a size of ${value}, outside the limits of 0 to ${most}`);
}

/**
 * Refuses a value outside its symbol's bounds.
 * @param {Manifest} manifest
 * @param {Sizes} sizes
 */
export function checkBounds({ plan }, sizes) {
  for (const [name, size] of sizes) {
    const symbol = plan.symbols.find((symbol) => symbol.name === name);
    if (!symbol) throw new RangeError(`the model has no size ${JSON.stringify(name)}`);
    if (!Number.isSafeInteger(size) || size < symbol.min || size > (symbol.max ?? Infinity)) {
      throw new RangeError(`the size ${name} is ${size}, but must be a whole number from ${symbol.min} to ${symbol.max ?? "any"}`);
    }
  }
}

/**
 * `fixed`, with the symbols that are axes of the inputs. Refuses shapes for which the entry does not hold.
 * @param {Manifest} manifest
 * @param {Entry} entry
 * @param {number[][]} shapes
 * @param {Sizes} fixed
 * @returns {Sizes}
 */
export function bind(manifest, entry, shapes, fixed) {
  const sizes = new Map(fixed);
  const mismatch = (/** @type {number} */ index) => {
    const { name, shape } = entry.inputs[index];
    const known = [...sizes].map(([symbol, size]) => `, ${symbol} = ${size}`).join("");
    return new RangeError(`input ${JSON.stringify(name)} must have the shape [${shape}]${known}, but has [${shapes[index]}]`);
  };
  entry.inputs.forEach(({ shape }, index) => {
    if (shape.length !== shapes[index].length) throw mismatch(index);
    shape.forEach((dim, axis) => {
      if (typeof dim === "string" && /^\w+$/.test(dim) && !sizes.has(dim)) sizes.set(dim, shapes[index][axis]);
    });
  });
  checkBounds(manifest, sizes);
  entry.inputs.forEach(({ shape }, index) => {
    if (shape.some((dim, axis) => evaluate(dim, sizes) !== shapes[index][axis])) throw mismatch(index);
  });
  const isKnown = (/** @type {Dim} */ dim) => (`${dim}`.match(/\b[A-Za-z_]\w*\b(?!\()/g) ?? []).every((name) => sizes.has(name));
  const assumed = manifest.assumed.filter(isKnown).map((value) => ({ value, fault: `the graph holds only where ${value} >= 0` }));
  const broken = [...assumed, ...entry.conditions].find(({ value }) => evaluate(value, sizes) < 0);
  if (broken) throw new RangeError(`${broken.fault}, with ${[...sizes].map(([name, size]) => `${name} = ${size}`).join(", ")}`);
  return sizes;
}

/**
 * Whether a run is over, from the words of its control buffer. If it is, `sizes` gets the measured symbols.
 * @param {Steering} steering
 * @param {Uint32Array} words
 * @param {Sizes} sizes
 * @returns {boolean}
 */
export function hasEnded({ end, faults, measured }, words, sizes) {
  const fault = words[0] - 2 ** 31;
  if (fault >= 0) throw new RangeError(`${faults[fault]}, for a size that the data gave`);
  if (words[0] === end) measured.forEach((symbol, index) => sizes.set(symbol, words[index + 1]));
  return words[0] === end;
}
