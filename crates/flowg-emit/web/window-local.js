// The link to a program that runs in the page itself, from a folder of `--emit wgsl` or `--emit wasm`.

import { load } from "./model.js";
import { Queue } from "./window-queue.js";
import { element, spell } from "./window-spell.js";
import { fail, openWindow } from "./window.js";

/** @import { Model, Tensor } from "./model.js" */
/** @import { Content, Header, Layout, Link, Widget } from "./window-types.js" */

const USUAL_RATE = 60;

/** @type {(widget: Widget, outputs: Record<string, Tensor>) => Content} */
function contentOf({ options, texts, arrays }, outputs) {
  const output = (/** @type {number} */ number) => outputs[`host.${number}`];
  const spelled = texts.map((datum) => {
    if (!datum.Array || options?.rows === undefined) return [spell(datum, output)];
    const [column, labels] = [output(datum.Array[0]), datum.Array[1]];
    return Array.from({ length: Math.min(column.data.length, options.rows) }, (_, row) => element(column, row, labels, null));
  });
  return { texts: spelled, arrays: arrays.map(output) };
}

/** @type {(bytes: ArrayBuffer) => Header} */
function headerOf(bytes) {
  const [[runs, , , ticks, status], [, norm, maxAbs, , , fill]] = [new Uint32Array(bytes), new Float32Array(bytes)];
  return { runs, norm, maxAbs, ticks, status, fill };
}

/** @implements {Link} */
class Local {
  /** @type {number[][]} */
  values = [];
  #status = { runs: 0, seconds: 0, notice: /** @type {string | null} */ (null), isPaused: false };
  #latest = { run: 0, outputs: /** @type {Record<string, Tensor>} */ ({}) };
  #steps = 1;
  #hasEnded = false;
  #changes = new EventTarget();

  /**
   * @param {Model} model
   * @param {{ window: Layout, stages: string[] }} effects
   */
  constructor(model, effects) {
    this.model = model;
    this.name = model.name;
    this.layout = effects.window;
    this.regulated = effects.stages;
    this.queue = new Queue(this.layout.slots);
  }

  /** @param {string} kind */
  #next(kind) {
    return new Promise((resolve) => this.#changes.addEventListener(kind, resolve, { once: true }));
  }

  /** @type {Link["write"]} */
  write(slot, words) {
    this.queue.push(slot, words);
    this.#changes.dispatchEvent(new Event("input"));
  }

  /** @type {Link["command"]} */
  async command(name) {
    this.#hasEnded ||= name === "end";
    this.#status.isPaused = name !== "resume";
    this.#steps = name === "step" ? this.#steps + 1 : Math.max(this.#steps, Number(name === "resume"));
    this.#changes.dispatchEvent(new Event("input"));
  }

  /** @type {Link["frame"]} */
  async frame(after) {
    while (this.#latest.run <= after) await this.#next("frame");
    const { run, outputs } = this.#latest;
    return { run, contents: this.layout.widgets.map((widget) => contentOf(widget, outputs)) };
  }

  /** @type {Link["chain"]} */
  async chain() {
    const stages = this.layout.stages.map(async ({ name, slot }) => {
      const waiting = this.queue.writes.findLast((write) => write.slot === slot)?.words;
      const words = slot === null ? null : (waiting ?? new Int32Array(await this.model.readState(this.layout.slots[slot].name)));
      const header = this.regulated.includes(name) ? headerOf(await this.model.readState(`metrics:${name}`)) : null;
      return { header, isAwake: words && Boolean(words[1]) };
    });
    return { stages: await Promise.all(stages), device: this.model.device, ...this.#status };
  }

  /** One run with the writes that wait, after which their events are over. */
  async #runOnce() {
    const [{ slots }, writes, started] = [this.layout, this.queue.take(), performance.now()];
    await Promise.all(writes.map(({ slot, words }) => this.model.writeState(slots[slot].name, words)));
    try {
      this.#latest = { outputs: await this.model.run({}), run: this.#status.runs + 1 };
      this.#status.notice = null;
      this.#changes.dispatchEvent(new Event("frame"));
    } catch (error) {
      // A failed check, which other input may mend.
      if (!(error instanceof RangeError)) throw error;
      this.#status.notice = error.message;
    }
    for (const { slot, words } of writes.filter(({ isEvent }) => isEvent)) {
      await this.model.writeState(slots[slot].name, words.fill(0, 0, slots[slot].events));
    }
    Object.assign(this.#status, { runs: this.#status.runs + 1, seconds: (performance.now() - started) / 1000 });
  }

  async runAll() {
    const rate = this.layout.rate ?? USUAL_RATE;
    const isDue = () => !this.#status.isPaused && (this.queue.writes.length > 0 || (rate > 0 && this.#status.notice === null));
    for (;;) {
      while (!this.#hasEnded && !this.#steps && !isDue()) await this.#next("input");
      if (this.#hasEnded) throw new Error("The program has ended.");
      this.#steps = Math.max(this.#steps - 1, 0);
      // Also without a rate, so that the page gets its turn.
      const period = new Promise((resolve) => setTimeout(resolve, rate && 1000 / rate));
      await Promise.all([this.#runOnce(), period]);
    }
  }
}

openWindow(async () => {
  const device = /** @type {"webgpu" | "wasm" | null} */ (new URLSearchParams(location.search).get("device")) ?? undefined;
  const [model, { metadata }] = await Promise.all([load({ device }), (await fetch("plan.json", { cache: "no-cache" })).json()]);
  const link = new Local(model, JSON.parse(metadata["lux.effects"].text));
  link.runAll().catch(fail);
  return link;
});
