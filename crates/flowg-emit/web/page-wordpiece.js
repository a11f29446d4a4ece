// BERT's tokenizer, from what page.json holds of it.

/** @import { WordPiece } from "./page-types.js" */

/** Control, format and private characters are dropped, but for tabs and line ends. */
const DROPPED = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/gu;
/** Each is a word of its own. */
const IDEOGRAPH = /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/gu;
/** All of ASCII's symbols count as punctuation. */
const PUNCTUATION = "\\p{P}$+<=>^`|~";
const WORD = new RegExp(`[${PUNCTUATION}]|[^${PUNCTUATION}\\p{White_Space}]+`, "gu");

/**
 * @param {WordPiece} tokenizer
 * @param {string} text
 * @returns {string[]}
 */
function words({ lowercases, stripsAccents }, text) {
  const spaced = text.replace(DROPPED, "").replace(IDEOGRAPH, " $& ");
  const bare = stripsAccents ? spaced.normalize("NFD").replace(/\p{Mn}/gu, "") : spaced;
  // Letter by letter, so that a last sigma is like any other.
  return (lowercases ? [...bare].map((letter) => letter.toLowerCase()).join("") : bare).match(WORD) ?? [];
}

/**
 * Takes the longest piece each time. A word that cannot be spelled so is unknown as a whole.
 * @param {WordPiece} tokenizer
 * @param {string} word
 * @returns {number[]}
 */
function pieces({ vocabulary, prefix, longestWord, unknown }, word) {
  const [letters, ids] = [[...word], /** @type {number[]} */ ([])];
  if (letters.length > longestWord) return [unknown];
  for (let start = 0, end = letters.length; start < letters.length; ) {
    const piece = (start ? prefix : "") + letters.slice(start, end).join("");
    if (Object.hasOwn(vocabulary, piece)) {
      ids.push(vocabulary[piece]);
      [start, end] = [end, letters.length];
    } else if (--end === start) return [unknown];
  }
  return ids;
}

/**
 * A text's tokens, within those that the model wants around it.
 * @param {WordPiece} tokenizer
 * @param {string} text
 * @returns {number[]}
 */
export function encode(tokenizer, text) {
  const { added, frame } = tokenizer;
  const spellings = Object.keys(added).filter(Boolean).sort((a, b) => b.length - a.length);
  const pattern = spellings.map((spelling) => spelling.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  const parts = pattern ? text.split(new RegExp(`(${pattern})`)) : [text];
  const ids = parts.flatMap((part, place) => (place % 2 ? added[part] : words(tokenizer, part).flatMap((word) => pieces(tokenizer, word))));
  return [frame[0], ...ids, frame[1]];
}
