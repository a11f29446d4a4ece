// The chat page. Whatever a model or a user writes reaches the document as text nodes, and never as markup.

/** @typedef {{role: "user" | "assistant", content: string}} Message */
/** @typedef {{content?: string | null, reasoning_content?: string | null}} Delta */
/**
 * @typedef {object} Chunk
 * @property {{delta: Delta, finish_reason: string | null}[]} [choices]
 * @property {{completion_tokens: number} | null} [usage]
 * @property {{message: string}} [error]
 */

const [chat, notice, composer, send, stop, clear] = ["chat", "notice", "composer", "send", "stop", "clear"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
const model = /** @type {HTMLSelectElement} */ (document.getElementById("model"));
const key = /** @type {HTMLInputElement} */ (document.getElementById("key"));
const draft = /** @type {HTMLTextAreaElement} */ (document.getElementById("draft"));

/** @type {Message[]} */
let messages = [];
/** What ends the answer that is being written. @type {AbortController | undefined} */
let running;

/**
 * @param {HTMLElement} parent
 * @param {string} tag
 * @param {string} className
 */
function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/** @param {unknown} error */
function tell(error) {
  notice.textContent = error instanceof Error ? error.message : String(error);
}

/**
 * Asks the server, and throws its refusal.
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function ask(path, options) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.value.trim()}` };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `the server answered ${response.status}`);
}

async function listModels() {
  /** @type {{data: {id: string, purposes: string[]}[]}} */
  const { data } = await (await ask("v1/models")).json();
  const names = data.filter(({ purposes }) => purposes.includes("generates text")).map(({ id }) => id);
  model.replaceChildren(...names.map((name) => new Option(name, name, false, name === model.value)));
  notice.textContent = names.length ? "" : "no model here generates text";
}

/**
 * The chunks of a stream of server-sent events.
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; (piece = await reader?.read()) && !piece.done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the connection was lost");
}

/** An answer on the page, as it grows. */
class Answer {
  article = add(chat, "article", "assistant");
  thoughts = Object.assign(add(this.article, "details", ""), { hidden: true, open: true });
  summary = add(this.thoughts, "summary", "", "Reasoning");
  reasoning = add(this.thoughts, "div", "reasoning");
  content = add(this.article, "div", "content");
  speed = add(this.article, "div", "speed");
  /** When it was asked for, and when its first and its latest token came. */
  times = { asked: performance.now(), first: NaN, latest: NaN };
  /** Until the usage comes, each piece of text counts as one. */
  tokens = 0;
  ending = "";
  /** What has come since the last frame. A model may be far faster than the page can be laid out. */
  unshown = { reasoning: "", content: "" };
  frame = 0;

  /** @param {Chunk} chunk */
  take({ choices, usage, error }) {
    if (error) throw new Error(error.message);
    const { content, reasoning_content: reasoning } = choices?.[0]?.delta ?? {};
    this.unshown.reasoning += reasoning ?? "";
    this.unshown.content += content ?? "";
    if (content || reasoning) {
      this.tokens += 1;
      this.times.latest = performance.now();
      this.times.first ||= this.times.latest;
    }
    this.tokens = usage?.completion_tokens ?? this.tokens;
    if (choices?.[0]?.finish_reason === "length") this.ending = "cut off at the limit";
    this.frame ||= requestAnimationFrame(() => this.show());
  }

  show() {
    const { reasoning, content } = this.unshown;
    const isAtEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
    [this.unshown, this.frame] = [{ reasoning: "", content: "" }, 0];
    if (reasoning) this.reasoning.append(reasoning);
    if (content) this.content.append(content);
    this.thoughts.hidden = !this.reasoning.hasChildNodes();

    const { asked, first, latest } = this.times;
    const rate = latest > first && `${(((this.tokens - 1) * 1000) / (latest - first)).toFixed(1)} tokens/s`;
    const wait = first && `first after ${Math.round(first - asked)} ms`;
    this.speed.textContent = [`${this.tokens} tokens`, rate, wait, this.ending].filter(Boolean).join(" · ");
    if (isAtEnd) chat.scrollTop = chat.scrollHeight;
  }
}

/** @param {AbortController | undefined} controller */
function setRunning(controller) {
  running = controller;
  [send.hidden, stop.hidden] = [Boolean(running), !running];
}

/** @param {string} text */
async function converse(text) {
  const [history, controller] = [messages, new AbortController()];
  const question = add(chat, "article", "user content", text);
  const answer = new Answer();
  history.push({ role: "user", content: text });
  [draft.value, notice.textContent, chat.scrollTop] = ["", "", chat.scrollHeight];
  setRunning(controller);
  try {
    const request = { model: model.value, messages: history, stream: true, stream_options: { include_usage: true } };
    const options = { method: "POST", body: JSON.stringify(request), signal: controller.signal };
    for await (const chunk of chunks(await ask("v1/chat/completions", options))) answer.take(chunk);
  } catch (error) {
    answer.ending = controller.signal.aborted ? "stopped" : "failed";
    if (!controller.signal.aborted) tell(error);
  }
  answer.show();
  setRunning(undefined);
  if (answer.tokens) {
    history.push({ role: "assistant", content: answer.content.textContent ?? "" });
  } else if (history === messages) {
    // Many templates refuse two questions in a row, so one without an answer goes back to where it was typed.
    history.pop();
    question.remove();
    answer.article.remove();
    draft.value ||= text;
  }
}

function submit() {
  if (!running && draft.value.trim()) converse(draft.value);
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});
stop.addEventListener("click", () => running?.abort());
clear.addEventListener("click", () => {
  running?.abort();
  messages = [];
  chat.replaceChildren();
  draft.focus();
});
key.addEventListener("change", () => listModels().catch(tell));
listModels().catch(tell);
