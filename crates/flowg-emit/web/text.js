// Text generation, on the entries of a language model.

import { trimEnd } from "./tokenizer.js";

/** @import { Elements, Model } from "./model.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { Metadata } from "./plan.js" */

/** The most tokens in one run. It bounds working memory, and how long one submit holds the GPU. */
const CHUNK = 128;
const NOT_FINITE = "the logits are not finite: the weights are damaged, or the model overflows 16-bit floats";

/** What Python, and so a chat template, takes for white space. */
const SPACE = /[\p{White_Space}\x1c-\x1f]/u;
/** Stands on each side of the format of a date in a chat's frame. */
const DATE = "\ue002";
/** Noncharacters, one of which marks the spellings of control tokens in a message. */
const MARKS = Array.from({ length: 32 }, (_, index) => String.fromCharCode(0xfdd0 + index));

/**
 * `text` with today's date in the places that the chat template has for it.
 * @param {string} text
 * @returns {string}
 */
function dated(text) {
  const now = new Date();
  const two = (/** @type {number} */ number) => `${number}`.padStart(2, "0");
  const word = (/** @type {Intl.DateTimeFormatOptions} */ options) => now.toLocaleDateString("en-US", options);
  /** @type {Record<string, string>} */
  const fields = {
    Y: `${now.getFullYear()}`, m: two(now.getMonth() + 1), d: two(now.getDate()),
    b: word({ month: "short" }), B: word({ month: "long" }), A: word({ weekday: "long" }),
    H: two(now.getHours()), M: two(now.getMinutes()), S: two(now.getSeconds()),
  };
  return text.split(DATE).map((part, place) => (place % 2 ? part.replace(/%(.)/g, (_, field) => fields[field]) : part)).join("");
}

/**
 * The tokens of a chat in which the user has said `text`.
 * @param {Tokenizer} tokenizer
 * @param {Metadata} metadata
 * @param {string} text
 * @returns {number[]}
 */
function chatTokens(tokenizer, metadata, text) {
  const frame = metadata["llm.chat.frame"]?.texts?.map(dated);
  const mark = MARKS.find((mark) => !text.includes(mark));
  const trimmed = trimEnd(text, SPACE).replace(new RegExp(`^${SPACE.source}+`, "u"), "");
  const isRefused = metadata["llm.chat.refused"]?.texts?.some((word) => (word ? text.includes(word) : !trimmed));
  if (!frame || !mark || isRefused) {
    throw new Error("the model's chat template does more than to frame this message; write the chat out, and set raw");
  }
  const message = tokenizer.mark(metadata["llm.chat.trims"]?.bool ? trimmed : text, mark);
  return tokenizer.encode(frame[0] + frame[1] + message + frame[2] + frame[3], true, mark);
}

/**
 * The tokens of a prompt. In a chat, the spelling of a control token in the message stays text.
 * @param {Tokenizer} tokenizer
 * @param {Metadata} metadata
 * @param {string} text
 * @param {boolean} raw
 * @returns {number[]}
 */
export function promptTokens(tokenizer, metadata, text, raw) {
  const isChat = !raw && Boolean(metadata["tokenizer.chat_template"]);
  const tokens = isChat ? chatTokens(tokenizer, metadata, text) : tokenizer.encode(text, raw);
  const start = isChat && !metadata["llm.chat.starts"]?.bool ? [] : (metadata["llm.tokens.start"]?.ints ?? []);
  const finish = isChat ? [] : (metadata["llm.tokens.finish"]?.ints ?? []);
  return [...(start.every((token, place) => token === tokens[place]) ? [] : start), ...tokens, ...finish];
}

/**
 * @param {Elements} logits
 * @param {number} temperature
 * @param {number} topK
 * @returns {number}
 */
function draw(logits, temperature, topK) {
  const scores = /** @type {Float32Array} */ (logits);
  if (!scores.every(Number.isFinite)) throw new Error(NOT_FINITE);
  const best = [...scores.keys()].sort((a, b) => scores[b] - scores[a]).slice(0, topK);
  const weights = best.map((token) => Math.exp((scores[token] - scores[best[0]]) / temperature));
  let rest = Math.random() * weights.reduce((sum, weight) => sum + weight);
  return best.find((_, index) => (rest -= weights[index]) < 0) ?? best[0];
}

/**
 * @param {Model["run"]} run
 * @param {Tokenizer | undefined} tokenizer
 * @param {Metadata} metadata
 * @param {number} context
 * @returns {Model["generate"]}
 */
export function generator(run, tokenizer, metadata, context) {
  const ids = (/** @type {number[]} */ data) => ({ shape: [data.length], data });
  let busy = false;

  return async function* (text, { maxTokens = 256, raw = false, temperature = 0, topK = 40, signal } = {}) {
    if (!tokenizer) throw new Error("the model is no language model with a tokenizer that flowg knows; use run");
    if (!(temperature >= 0 && topK >= 1 && maxTokens >= 0)) throw new RangeError("temperature and maxTokens must be 0 or more, and topK 1 or more");
    const prompt = promptTokens(tokenizer, metadata, text, raw);
    if (!prompt.length) throw new RangeError("the prompt has no tokens");
    const unknown = prompt.find((token) => token >= (metadata["llm.vocabulary"]?.int ?? Infinity));
    if (unknown !== undefined) throw new RangeError(`the prompt has token ${unknown}, for which the model has no embedding`);
    if (prompt.length > context) throw new RangeError(`the prompt has ${prompt.length} tokens, more than the context of ${context}`);
    if (busy) throw new Error("the model is still generating another text");

    /**
     * The token that follows `tokens`. Greedy decoding leaves each on the device for the next run.
     * @param {number[]} tokens
     * @param {number} start
     * @returns {Promise<number>}
     */
    async function next(tokens, start) {
      signal?.throwIfAborted();
      const fed = { tokens: ids(tokens), positions: ids(tokens.map((_, index) => start + index)) };
      const [last, decodes] = [ids([tokens.length - 1]), start >= prompt.length];
      if (temperature) {
        const { logits } = await (decodes ? run(fed, "step") : run({ ...fed, last }, "last_logits"));
        return draw(logits.data, temperature, topK);
      }
      const { token } = await (decodes ? run({}, "greedy") : run({ ...fed, last, next: ids([start + tokens.length]) }, "prompt"));
      if (token.data[0] < 0) throw new Error(NOT_FINITE);
      return Number(token.data[0]);
    }

    busy = true;
    try {
      const [decoder, limit] = [new TextDecoder("utf-8", { ignoreBOM: true }), Math.min(maxTokens, context - prompt.length + 1)];
      let token = 0;
      for (let start = 0; limit && start < prompt.length; start += CHUNK) token = await next(prompt.slice(start, start + CHUNK), start);
      for (let count = 1; count <= limit && !metadata["llm.tokens.ends"]?.ints?.includes(token); count++) {
        yield decoder.decode(tokenizer.bytes(token), { stream: count < limit });
        if (count < limit) token = await next([token], prompt.length + count - 1);
      }
    } finally {
      busy = false;
    }
  };
}
