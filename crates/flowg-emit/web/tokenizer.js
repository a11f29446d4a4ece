// Byte-level BPE and SentencePiece BPE, from the metadata in plan.json.

/** @import { Metadata } from "./plan.js" */
/** @typedef {{ text: string, previous?: Part, next?: Part }} Part */
/** @typedef {{ rank: number, at: number, left: Part, right: Part, length: number }} Candidate */

/** How SentencePiece spells a space. */
const SPACE = "\u2581";
const utf8 = new TextEncoder();

/** Byte-level vocabularies spell a printable Latin-1 byte as itself, and count the others up from U+0100. */
const CHARACTERS = Array.from({ length: 256 }, (_, byte) =>
  String.fromCharCode(byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 162 + byte : byte === 173 ? 323 : byte),
);
const BYTES = new Map(CHARACTERS.map((character, byte) => [character, byte]));

/**
 * A pattern in JavaScript's dialect, whose `\s` is another set and which may lack `(?i:)`.
 * @param {string} pattern
 * @returns {RegExp}
 */
function compile(pattern) {
  const anyCase = (/** @type {string} */ letter) => `[${letter}${letter.toUpperCase()}${letter === "s" ? "\u017f" : ""}]`;
  const cased = pattern.replace(/\(\?i:([^)]*)\)/g, (_, inner) => `(?:${inner.replace(/[a-z]/g, anyCase)})`);
  return new RegExp(cased.replaceAll("\\s", "\\p{White_Space}").replaceAll("\\S", "\\P{White_Space}"), "gu");
}

/**
 * `text` cut at the edges of the matches, which are the pieces at odd places.
 * @param {string} text
 * @param {RegExp} pattern
 * @returns {string[]}
 */
function cut(text, pattern) {
  const pieces = [];
  let done = 0;
  for (const { 0: found, index } of text.matchAll(pattern)) {
    pieces.push(text.slice(done, index), found);
    done = index + found.length;
  }
  return [...pieces, text.slice(done)];
}

/**
 * Joins neighbours for as long as `rank` allows: the lowest rank first, and the leftmost among equals.
 * @param {string[]} texts
 * @param {(left: string, right: string) => number | undefined} rank
 * @returns {string[]}
 */
function merge(texts, rank) {
  /** @type {(Part & { at: number })[]} */
  const parts = texts.map((text, at) => ({ text, at }));
  parts.forEach((part, at) => Object.assign(part, { previous: parts[at - 1], next: parts[at + 1] }));
  /** @type {Candidate[]} */
  const heap = [];
  const precedes = (/** @type {number} */ a, /** @type {number} */ b) => (heap[a].rank - heap[b].rank || heap[a].at - heap[b].at) < 0;
  const swap = (/** @type {number} */ a, /** @type {number} */ b) => ([heap[a], heap[b]] = [heap[b], heap[a]]);
  const offer = (/** @type {Part | undefined} */ left) => {
    const order = left?.next && rank(left.text, left.next.text);
    if (!left?.next || order === undefined) return;
    const at = /** @type {typeof parts[0]} */ (left).at;
    heap.push({ rank: order, at, left, right: left.next, length: left.text.length + left.next.text.length });
    for (let i = heap.length - 1; i > 0 && precedes(i, (i - 1) >> 1); i = (i - 1) >> 1) swap(i, (i - 1) >> 1);
  };
  parts.forEach(offer);
  while (heap.length) {
    const { left, right, length } = heap[0];
    swap(0, heap.length - 1);
    heap.pop();
    for (let i = 0, child = 1; child < heap.length; i = child, child = 2 * i + 1) {
      if (child + 1 < heap.length && precedes(child + 1, child)) child++;
      if (!precedes(child, i)) break;
      swap(i, child);
    }
    if (!left.text || left.next !== right || left.text.length + right.text.length !== length) continue;
    [left.text, left.next, right.text] = [left.text + right.text, right.next, ""];
    if (left.next) left.next.previous = left;
    [left.previous, left].forEach(offer);
  }
  return parts.map(({ text }) => text).filter(Boolean);
}

export class Tokenizer {
  #tokens;
  /** A letter for each token: normal, control, added, byte, unknown (`?`) or unused (`-`). */
  #kinds;
  #isByteLevel;
  /** @type {(text: string, isFirst: boolean) => number[]} */
  #plain;
  /** The tokens that swallow the white space after them. */
  #strips;
  /** The tokens that are matched whole: without control tokens, and with them. */
  #whole;

  /** @param {Metadata} metadata */
  constructor(metadata) {
    this.#tokens = metadata["tokenizer.ggml.tokens"]?.texts ?? [];
    this.#kinds = metadata["llm.tokens.kinds"]?.text ?? "";
    this.#strips = metadata["llm.tokens.strips"]?.ints ?? [];
    this.#isByteLevel = metadata["tokenizer.ggml.model"]?.text === "gpt2";
    this.#plain = this.#isByteLevel ? this.#byteLevel(metadata) : this.#sentencePiece(metadata);
    this.#whole = ["a", "ac?"].map((kinds) => {
      const ids = this.#ids(kinds);
      const spellings = [...ids.keys()].filter(Boolean).sort((a, b) => b.length - a.length);
      const pattern = spellings.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
      return { ids, pattern: new RegExp(pattern || "(?!)", "g") };
    });
  }

  /**
   * @param {string} kinds
   * @returns {Map<string, number>}
   */
  #ids(kinds) {
    return new Map(this.#tokens.flatMap((text, id) => (kinds.includes(this.#kinds[id]) ? [/** @type {const} */ ([text, id])] : [])));
  }

  /**
   * @param {Metadata} metadata
   * @returns {(text: string) => number[]}
   */
  #byteLevel(metadata) {
    const ids = this.#ids("nab?-");
    const unknown = this.#tokens[this.#kinds.indexOf("?")];
    const passes = (metadata["llm.tokens.splits"]?.texts ?? []).map(compile);
    const rules = metadata["tokenizer.ggml.merges"]?.texts ?? [];
    const ranks = new Map(rules.map((rule, rank) => /** @type {const} */ ([rule, rank])).reverse());
    const word = (/** @type {string} */ text) => {
      const characters = Array.from(utf8.encode(text), (byte) => CHARACTERS[byte]);
      const whole = metadata["llm.tokens.whole_words"]?.bool ? ids.get(characters.join("")) : undefined;
      if (whole !== undefined) return [whole];
      const known = characters.flatMap((character) => (ids.has(character) ? character : (unknown ?? [])));
      const parts = merge(known, (left, right) => (ids.has(left + right) ? ranks.get(`${left} ${right}`) : undefined));
      return parts.flatMap((part) => ids.get(part) ?? []);
    };
    const compose = (/** @type {string} */ text) => (metadata["llm.tokens.composes"]?.bool ? text.normalize("NFC") : text);
    return (text) => passes.reduce((pieces, pass) => pieces.flatMap((piece) => cut(piece, pass)).filter(Boolean), [compose(text)]).flatMap(word);
  }

  /**
   * @param {Metadata} metadata
   * @returns {(text: string, isFirst: boolean) => number[]}
   */
  #sentencePiece(metadata) {
    const ids = this.#ids("na");
    const bytes = new Map([...this.#ids("b").values()].map((id) => [this.bytes(id)[0], id]));
    const declared = metadata["tokenizer.ggml.unknown_token_id"]?.int ?? -1;
    const unknown = declared in this.#tokens ? declared : this.#kinds.indexOf("?");
    const scores = metadata["tokenizer.ggml.scores"]?.floats ?? [];
    const prefix = (metadata["tokenizer.ggml.add_space_prefix"]?.bool ?? true) ? SPACE : "";
    const rank = (/** @type {string} */ left, /** @type {string} */ right) => {
      const id = ids.get(left + right);
      return id === undefined ? id : -Number(`${scores[id] ?? 0}`.replace("inf", "Infinity"));
    };
    const scheme = metadata["tokenizer.ggml.prepend_scheme"]?.text;
    return (text, isFirst) => {
      const wantsSpace = !scheme || ((isFirst || scheme !== "first") && !/^[ \u2581]/.test(text));
      /** @type {number[]} */
      const tokens = [];
      for (const part of merge([...((wantsSpace ? prefix : "") + text.replaceAll(" ", SPACE))], rank)) {
        const spelled = ids.has(part) ? [ids.get(part)] : Array.from(utf8.encode(part), (byte) => bytes.get(byte));
        if (spelled.every((id) => id !== undefined)) tokens.push(...spelled);
        // A run of unknown characters is one token.
        else if (unknown >= 0 && tokens.at(-1) !== unknown) tokens.push(unknown);
      }
      return tokens;
    };
  }

  /**
   * @param {string} text
   * @param {boolean} [special]
   * @param {boolean} [isFirst] Whether nothing comes before it.
   * @returns {number[]}
   */
  encode(text, special = false, isFirst = true) {
    const { ids, pattern } = this.#whole[Number(special)];
    return cut(text, pattern).flatMap((piece, place, pieces) => {
      if (place % 2) return ids.get(piece) ?? [];
      const plain = this.strip(ids.get(pieces[place - 1]), piece);
      return plain ? this.#plain(plain, isFirst && place === 0) : [];
    });
  }

  /**
   * `text` without the white space that the token before it swallows.
   * @param {number | undefined} token
   * @param {string} text
   * @returns {string}
   */
  strip(token, text) {
    return this.#strips.includes(token ?? -1) ? text.replace(/^\p{White_Space}+/u, "") : text;
  }

  /**
   * @param {number} token
   * @returns {Uint8Array}
   */
  bytes(token) {
    const [text, kind] = [this.#tokens[token], this.#kinds[token]];
    if (kind === "b") return Uint8Array.of(parseInt(text.slice(3, 5), 16));
    if (kind !== "n") return utf8.encode(kind === "a" ? text : kind === "?" ? "\ufffd" : "");
    if (!this.#isByteLevel) return utf8.encode(text.replaceAll(SPACE, " "));
    return Uint8Array.from([...text].flatMap((character) => BYTES.get(character) ?? [...utf8.encode(character)]));
  }
}
