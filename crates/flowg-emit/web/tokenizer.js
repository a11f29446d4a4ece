// BPE of bytes or of characters, from the metadata in plan.json.

/** @import { Metadata } from "./plan.js" */
/** @typedef {{ text: string, previous?: Part, next?: Part }} Part */
/** @typedef {{ rank: number[], at: number, left: Part, right: Part, length: number }} Candidate */
/** @typedef {{ normalize: (text: string) => string, encode: (text: string, isFirst: boolean) => number[] }} Pipeline */
/** @typedef {(left: string, right: string) => number[] | undefined} Rank The lowest goes first, by its first number that differs. */
/** @typedef {{ ids: Map<string, number>, pattern: RegExp }} Finder */

/** A character that makes an added token part of a word. */
const WORD = "[\\p{Alphabetic}\\p{M}\\p{Nd}\\p{Pc}\\p{Join_Control}]";
const [ENDS_IN_WORD, STARTS_WITH_WORD] = [new RegExp(`${WORD}$`, "u"), new RegExp(`^${WORD}`, "u")];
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
 * @param {Rank} rank
 * @returns {string[]}
 */
function merge(texts, rank) {
  /** @type {(Part & { at: number })[]} */
  const parts = texts.map((text, at) => ({ text, at }));
  parts.forEach((part, at) => Object.assign(part, { previous: parts[at - 1], next: parts[at + 1] }));
  /** @type {Candidate[]} */
  const heap = [];
  const precedes = (/** @type {number} */ a, /** @type {number} */ b) => {
    const place = heap[a].rank.findIndex((number, index) => number !== heap[b].rank[index]);
    return place < 0 ? heap[a].at < heap[b].at : heap[a].rank[place] < heap[b].rank[place];
  };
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

/**
 * `text` without the characters of a class at its end. A pattern would take quadratic time.
 * @param {string} text
 * @param {RegExp} character
 * @returns {string}
 */
export function trimEnd(text, character) {
  let end = text.length;
  while (end > 0 && character.test(text[end - 1])) end--;
  return text.slice(0, end);
}

/**
 * @param {[string, number][]} tokens
 * @returns {Finder}
 */
function finder(tokens) {
  const spellings = tokens.map(([text]) => text).filter(Boolean).sort((a, b) => b.length - a.length);
  const pattern = spellings.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  return { ids: new Map(tokens), pattern: new RegExp(pattern || "(?!)", "g") };
}

/**
 * The stages that lead up to the words.
 * @param {Metadata} metadata
 * @param {(word: string) => number[]} model
 * @returns {Pipeline}
 */
function pipeline(metadata, model) {
  const [composes, prepends, escapes] = ["composes", "prepends", "escapes"].map((key) => metadata[`llm.tokens.${key}`]?.bool);
  const scheme = metadata["llm.tokens.prepend_scheme"]?.text;
  const passes = (metadata["llm.tokens.splits"]?.texts ?? []).map(compile);
  return {
    normalize(text) {
      const composed = composes ? text.normalize("NFC") : text;
      return (prepends && text ? SPACE : "") + (escapes ? composed.replaceAll(" ", SPACE) : composed);
    },
    encode(text, isFirst) {
      const wantsSpace = (scheme === "always" || (scheme === "first" && isFirst)) && /^[^ \u2581]/.test(text);
      const piece = (wantsSpace ? SPACE : "") + (scheme ? text.replaceAll(" ", SPACE) : text);
      return passes.reduce((words, pass) => words.flatMap((word) => cut(word, pass)).filter(Boolean), [piece]).flatMap(model);
    },
  };
}

export class Tokenizer {
  #tokens;
  /** A letter for each token: normal, control, added, byte, unknown (`?`) or unused (`-`). */
  #kinds;
  #isByteLevel;
  /** @type {Pipeline} */
  #pipeline;
  /** The tokens that swallow the white space before them or behind them, and those that may not touch a word. */
  #rules;
  /** Without control tokens and with them: those that are found in the text as it is, and then in the normalized text. */
  #finders;
  /** The spellings of the control tokens. */
  #controls;

  /** @param {Metadata} metadata */
  constructor(metadata) {
    const listed = (/** @type {string} */ key) => new Set(metadata[`llm.tokens.${key}`]?.ints);
    this.#tokens = metadata["tokenizer.ggml.tokens"]?.texts ?? [];
    this.#kinds = metadata["llm.tokens.kinds"]?.text ?? "";
    this.#rules = { lstrip: listed("lstrip"), rstrip: listed("strips"), singleWord: listed("single_word") };
    this.#isByteLevel = metadata["llm.tokens.byte_level"]?.bool ?? false;
    this.#pipeline = pipeline(metadata, this.#isByteLevel ? this.#ofBytes(metadata) : this.#ofCharacters(metadata));
    const normalized = listed("normalized");
    this.#finders = ["a", "ac?"].map((kinds) => {
      const all = [...this.#ids(kinds)];
      const late = all.filter(([, id]) => normalized.has(id));
      return [finder(all.filter(([, id]) => !normalized.has(id))), finder(late.map(([text, id]) => [this.#pipeline.normalize(text), id]))];
    });
    this.#controls = finder([...this.#ids("c?")]).pattern;
  }

  /**
   * @param {string} kinds
   * @returns {Map<string, number>}
   */
  #ids(kinds) {
    return new Map(this.#tokens.flatMap((text, id) => (kinds.includes(this.#kinds[id]) ? [/** @type {const} */ ([text, id])] : [])));
  }

  /**
   * Those tokens, and the control tokens of a single character, which has no other token.
   * @param {string} kinds
   * @returns {Map<string, number>}
   */
  #ordinary(kinds) {
    return new Map([...[...this.#ids("c")].filter(([text]) => [...text].length === 1), ...this.#ids(kinds)]);
  }

  /**
   * The rank of joining two spellings by the model's list of merges.
   * @param {Metadata} metadata
   * @param {Map<string, number>} ids
   * @returns {Rank}
   */
  #byRank(metadata, ids) {
    const rules = metadata["tokenizer.ggml.merges"]?.texts ?? [];
    const ranks = new Map(rules.map((rule, rank) => /** @type {[string, number[]]} */ ([rule, [rank]])).reverse());
    return (left, right) => (ids.has(left) && ids.has(right) && ids.has(left + right) ? ranks.get(`${left} ${right}`) : undefined);
  }

  /**
   * @param {Metadata} metadata
   * @returns {(word: string) => number[]}
   */
  #ofBytes(metadata) {
    const ids = this.#ordinary("nab?-");
    const unknown = metadata["llm.tokens.unknown"]?.ints ?? [];
    const rank = this.#byRank(metadata, ids);
    return (word) => {
      const characters = Array.from(utf8.encode(word), (byte) => CHARACTERS[byte]);
      const whole = metadata["llm.tokens.whole_words"]?.bool ? ids.get(characters.join("")) : undefined;
      if (whole !== undefined) return [whole];
      const kept = characters.filter((character) => unknown.length || ids.has(character));
      return merge(kept, rank).flatMap((part) => ids.get(part) ?? unknown);
    };
  }

  /**
   * @param {Metadata} metadata
   * @returns {(word: string) => number[]}
   */
  #ofCharacters(metadata) {
    const ids = this.#ordinary("na");
    const bytes = new Map([...this.#ids("b").values()].map((id) => [this.bytes(id)[0], id]));
    const unknown = metadata["llm.tokens.unknown"]?.ints ?? [];
    const scores = metadata["tokenizer.ggml.scores"]?.floats ?? metadata["tokenizer.ggml.scores"]?.ints ?? [];
    /** @type {Rank} */
    const byScore = (left, right) => {
      const id = ids.has(left) && ids.has(right) ? ids.get(left + right) : undefined;
      return id === undefined ? id : [-Number(`${scores[id] ?? 0}`.replace("inf", "Infinity")), -[...left].length, id];
    };
    const rank = metadata["llm.tokens.by_rank"]?.bool ? this.#byRank(metadata, ids) : byScore;
    return (word) => {
      const whole = metadata["llm.tokens.whole_words"]?.bool ? ids.get(word) : undefined;
      if (whole !== undefined) return [whole];
      /** @type {number[]} */
      const tokens = [];
      const kept = [...word].filter((character) => unknown.length || bytes.size || ids.has(character));
      for (const part of merge(kept, rank)) {
        const spelled = ids.has(part) ? [ids.get(part)] : Array.from(utf8.encode(part), (byte) => bytes.get(byte));
        if (spelled.every((id) => id !== undefined)) tokens.push(...spelled);
        // A run of unknown characters is one token.
        else if (tokens.at(-1) !== unknown[0]) tokens.push(...unknown);
      }
      return tokens;
    };
  }

  /**
   * `text` cut into added tokens, and the texts between them with their places. A spelling that follows `mark` is text.
   * @param {string} text
   * @param {Finder} finder
   * @param {string} mark
   * @returns {(number | [string, number])[]}
   */
  #split(text, { ids, pattern }, mark) {
    /** @type {(number | [string, number])[]} */
    const pieces = [];
    let [done, found] = [0, /** @type {RegExpExecArray | null} */ (null)];
    for (pattern.lastIndex = 0; (found = pattern.exec(text)); ) {
      const [id, start, end] = [ids.get(found[0]) ?? -1, found.index, pattern.lastIndex];
      const touchesWord = () => ENDS_IN_WORD.test(text.slice(Math.max(0, start - 2), start)) || STARTS_WITH_WORD.test(text.slice(end, end + 2));
      if (mark && text[start - 1] === mark) pattern.lastIndex = start + 1;
      else if (!this.#rules.singleWord.has(id) || !touchesWord()) {
        const between = text.slice(done, start);
        pieces.push([this.#rules.lstrip.has(id) ? trimEnd(between, /\p{White_Space}/u) : between, done], id);
        done = this.#rules.rstrip.has(id) ? Math.max(done, end) : end;
        while (this.#rules.rstrip.has(id) && /\p{White_Space}/u.test(text[done] ?? "")) done++;
      }
    }
    pieces.push([text.slice(done), done]);
    return pieces.filter((piece) => typeof piece === "number" || piece[0]);
  }

  /**
   * @param {string} text
   * @param {boolean} [special]
   * @param {string} [mark] A character that `mark` has put into the text.
   * @returns {number[]}
   */
  encode(text, special = false, mark = "") {
    const [raw, normalized] = this.#finders[Number(special)];
    return this.#split(text, raw, mark).flatMap((outer) => {
      if (typeof outer === "number") return outer;
      return this.#split(this.#pipeline.normalize(outer[0]), normalized, mark).flatMap((inner) =>
        typeof inner === "number" ? inner : this.#pipeline.encode(mark ? inner[0].replaceAll(mark, "") : inner[0], outer[1] + inner[1] === 0),
      );
    });
  }

  /**
   * `text` with `mark` in front of each spelling of a control token, which `encode` then takes as text.
   * @param {string} text
   * @param {string} mark
   * @returns {string}
   */
  mark(text, mark) {
    return text.replace(new RegExp(`(?=${this.#controls.source})`, "g"), mark);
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
