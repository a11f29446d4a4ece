// The page's controls and status lines. A model's text is only ever set as text.

/** @import { Page } from "./page-types.js" */

export const element = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
export const say = (/** @type {string} */ text) => (element("status").textContent = text);
export const fail = (/** @type {unknown} */ error) => (element("error").textContent = error instanceof Error ? error.message : `${error}`);

/** Gives the page time to draw, since WebAssembly holds this thread. */
export const breathe = (milliseconds = 0) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** @type {Map<string, string>} */
const timings = new Map();

/**
 * Adds a timing to the page, or replaces the one of that name.
 * @param {string} name
 * @param {number | string} value Milliseconds, or a text.
 */
export function report(name, value) {
  const spelled = (/** @type {number} */ time) => (time < 1000 ? `${time.toFixed(1)} ms` : `${(time / 1000).toFixed(2)} s`);
  timings.set(name, typeof value === "number" ? spelled(value) : value);
  element("timings").textContent = [...timings].map(([name, text]) => `${name}: ${text}`).join(" · ");
}

/**
 * Shows a form, and runs `job` whenever it is submitted.
 * @param {string} id
 * @param {() => Promise<void>} job
 */
export function offer(id, job) {
  const [form, button] = [element(id), /** @type {HTMLButtonElement} */ (element(id).querySelector("button"))];
  form.hidden = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    element("output").textContent = element("error").textContent = "";
    button.disabled = true;
    await job().catch(fail);
    button.disabled = false;
  };
}

/**
 * A box for an input or an output, with a menu if there are several ways to give or show it.
 * @template {{ name: string, isSuggested: boolean }} Choice
 * @param {string} title
 * @param {Choice[]} choices The first that is suggested is on show.
 * @param {(choice: Choice) => Node[]} draw
 * @returns {HTMLElement}
 */
export function panel(title, choices, draw) {
  const menu = make("select", { className: "way", ariaLabel: title, hidden: choices.length < 2 }, ...choices.map(({ name }) => new Option(name)));
  const body = make("div");
  const show = () => body.replaceChildren(...draw(choices[menu.selectedIndex]));
  Object.assign(menu, { selectedIndex: choices.findIndex(({ isSuggested }) => isSuggested), onchange: show });
  show();
  return make("fieldset", {}, make("legend", {}, title), menu, body);
}

/** How an input is prepared. Each setting can be edited, and says whether the model's files gave it or it is assumed. */
export class Settings {
  #stated;
  #onChange;
  #summary = make("summary");
  /** @type {Map<string, { label: string, control: HTMLInputElement | HTMLSelectElement, origin: HTMLElement }>} */
  #rows = new Map();
  node = make("details", {}, this.#summary);

  /**
   * @param {Page} page
   * @param {() => void} onChange
   */
  constructor({ stated, omitted }, onChange) {
    this.#stated = stated;
    this.#onChange = onChange;
    if (!omitted.length) return;
    this.node.open = true;
    this.node.append(make("p", { className: "assumed" }, `The model also asks for ${omitted.join(", ")}, which this page leaves out.`));
  }

  /**
   * @param {string} key
   * @param {string} label
   * @param {string | number | number[]} assumed
   * @param {string[]} [options]
   */
  add(key, label, assumed, options) {
    const stated = this.#stated[key];
    const control = options ? make("select", {}, ...options.map((option) => new Option(option))) : make("input");
    const origin = make("small", { className: stated ? "" : "assumed" }, stated ? `from ${stated.source}` : "assumed");
    Object.assign(control, { name: key, value: [stated?.value ?? assumed].flat().join(", ") });
    control.onchange = () => {
      Object.assign(origin, { className: "", textContent: "your choice" });
      this.#summarize();
      this.#onChange();
    };
    this.#rows.set(key, { label, control, origin });
    this.node.append(make("label", { className: "setting" }, make("span", {}, label), control, origin));
    this.node.open ||= !stated;
    this.#summarize();
  }

  /**
   * Changes a setting that is still assumed.
   * @param {string} key
   * @param {number} value
   */
  assume(key, value) {
    const row = this.#rows.get(key);
    if (row?.origin.className) row.control.value = `${value}`;
  }

  text = (/** @type {string} */ key) => this.#rows.get(key)?.control.value ?? "";

  /**
   * `count` numbers, for all of which one may stand.
   * @param {string} key
   * @param {number} count
   * @param {string} wanted What `accepts` asks for, in words.
   * @param {(number: number) => boolean} accepts
   * @returns {number[]}
   */
  numbers(key, count, wanted, accepts) {
    const numbers = this.text(key).split(/[\s,]+/).filter(Boolean).map(Number);
    const isSound = numbers.every((number) => Number.isFinite(number) && accepts(number));
    if (isSound && numbers.length === count) return numbers;
    if (isSound && new Set(numbers).size === 1) return Array(count).fill(numbers[0]);
    this.node.open = true;
    throw new Error(`"${this.#rows.get(key)?.label}" must be ${wanted}${count > 1 ? `, or ${count} of them` : ""}`);
  }

  #summarize() {
    const assumed = [...this.#rows.values()].filter(({ origin }) => origin.className).length;
    this.#summary.className = assumed ? "assumed" : "";
    this.#summary.textContent = assumed ? `Preprocessing: ${assumed} assumed, since the model does not say` : "Preprocessing";
  }
}
