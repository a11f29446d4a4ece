// A text as an input, and the inputs that follow from a text or a sound, such as its mask.

import { make } from "./page-form.js";
import { filled } from "./page-numbers.js";
import { encode } from "./page-wordpiece.js";

/** @import { Port } from "./model.js" */
/** @import { Field, Given, Page, Way, WordPiece } from "./page-types.js" */

/** The names are those of Transformers, and then those of flowg's own encoders. */
const TOKENS = ["input_ids", "tokens"];

/**
 * The shape and one row of each input that follows from another.
 * @type {Map<string, (shape: number[], used: number) => [number[], number[]]>}
 */
const FOLLOWERS = new Map([
  ["attention_mask", (shape, used) => [shape, Array.from({ length: shape[1] }, (_, place) => Number(place < used))]],
  ["token_type_ids", (shape) => [shape, [0]]],
  ["types", (shape) => [shape, [0]]],
  ["starts", (shape) => [[shape[0]], [0]]],
  ["lengths", (shape, used) => [[shape[0]], [used]]],
]);

/**
 * @param {Port} port
 * @param {WordPiece} tokenizer
 * @param {number} mostTokens
 * @returns {Field}
 */
function textField(port, tokenizer, mostTokens) {
  const box = make("textarea", { rows: 3, ariaLabel: port.name, placeholder: "Write a text" });
  /** @returns {Promise<Given>} */
  async function read() {
    const ids = encode(tokenizer, box.value);
    const shape = port.shape.map((dim, axis) => (typeof dim === "number" ? dim : axis ? ids.length : 1));
    const most = Math.min(shape[1], mostTokens);
    if (ids.length > most) throw new Error(`the text has ${ids.length} tokens, and the model takes at most ${most}`);
    return { ...filled(port, shape, ids.concat(Array(shape[1] - ids.length).fill(tokenizer.padding))), filled: ids.length };
  }
  return { nodes: [box], read };
}

/**
 * @param {Port} port
 * @param {Page} page
 * @returns {Way[]}
 */
export function textWays(port, { wordPiece, mostTokens }) {
  if (!wordPiece || !TOKENS.includes(port.name) || port.shape.length !== 2) return [];
  return [{ name: "text", isSuggested: true, field: () => textField(port, wordPiece, mostTokens ?? Infinity) }];
}

/**
 * @param {Port} port
 * @param {Port | undefined} leader The input that takes a text or a sound.
 * @returns {Way[]}
 */
export function followerWays(port, leader) {
  const follow = FOLLOWERS.get(port.name);
  if (!follow || leader?.shape.length !== 2) return [];
  /** @type {Field["read"]} */
  const read = async (input) => {
    const { shape, filled: used = shape[1] } = await input(leader);
    return filled(port, ...follow(shape, used));
  };
  return [{ name: "automatic", isSuggested: true, field: () => ({ nodes: [make("small", {}, `It follows from ${leader.name}.`)], read }) }];
}
