// Text generation, on the entries of a language model.

/** @import { Elements, Model } from "./model.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { Metadata } from "./plan.js" */

/** The most tokens in one run. It bounds working memory, and how long one submit holds the GPU. */
const CHUNK = 128;
const NOT_FINITE = "the logits are not finite: the weights are damaged, or the model overflows 16-bit floats";

/**
 * The tokens of a prompt. In a chat, the spelling of a control token in the message stays text.
 * @param {Tokenizer} tokenizer
 * @param {Metadata} metadata
 * @param {string} text
 * @param {boolean} raw
 * @returns {number[]}
 */
export function promptTokens(tokenizer, metadata, text, raw) {
  const frame = raw ? undefined : metadata["llm.chat.frame"]?.texts;
  if (!raw && !frame && metadata["tokenizer.chat_template"]) {
    throw new Error("the model's chat template does more than to frame a message; write the chat out, and set raw");
  }
  const [head, before, after, tail] = frame ?? ["", "", "", ""];
  const message = frame && metadata["llm.chat.trims"]?.bool ? text.trim() : text;
  const opening = tokenizer.encode(head, true);
  const middle = tokenizer.encode(tokenizer.strip(opening.at(-1), before + message + after), raw, !head);
  const tokens = [...opening, ...middle, ...tokenizer.encode(tail, true, false)];
  return [...(metadata["llm.tokens.start"]?.ints ?? []).filter((start) => start !== tokens[0]), ...tokens];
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
