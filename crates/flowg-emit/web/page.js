// The page: it loads the model, and offers each input and shows each output in the way that it suggests.

import { load } from "./model.js";
import { classViews } from "./page-classes.js";
import { breathe, element, fail, offer, panel, report, say } from "./page-form.js";
import { imageViews, imageWays } from "./page-image.js";
import { numbersView, numbersWay, signature } from "./page-numbers.js";
import { offerPrompt } from "./page-prompt.js";
import { soundWays } from "./page-sound.js";
import { followerWays, textWays } from "./page-text.js";

/** @import { Model, Port, Signature, Tensor } from "./model.js" */
/** @import { Field, Given, Page } from "./page-types.js" */

/**
 * Draws the inputs of a function. The map has the field that is on show for each.
 * @param {Signature} chosen
 * @param {Page} page
 * @returns {Map<Port, Field>}
 */
function showInputs({ inputs, outputs }, page) {
  const sequenceWays = (/** @type {Port} */ port) => [...textWays(port, page), ...soundWays(port, inputs, page)];
  const leader = inputs.find((port) => sequenceWays(port).some(({ isSuggested }) => isSuggested));
  const fields = new Map();
  const draw = (/** @type {Port} */ port) => {
    const own = [...imageWays(port, outputs, page), ...sequenceWays(port), numbersWay(port)];
    return panel(signature(port), [...(port === leader ? [] : followerWays(port, leader)), ...own], (way) => fields.set(port, way.field()).get(port).nodes);
  };
  element("inputs").replaceChildren(...inputs.map(draw));
  return fields;
}

/**
 * @param {Map<Port, Field>} fields
 * @returns {Promise<Record<string, Given>>}
 */
async function readInputs(fields) {
  /** @type {Map<Port, Promise<Given>>} */
  const started = new Map();
  /** @type {(port: Port) => Promise<Given>} */
  const input = (port) => {
    const named = (/** @type {Error} */ cause) => Promise.reject(cause.cause ? cause : new Error(`input ${JSON.stringify(port.name)}: ${cause.message}`, { cause }));
    const value = started.get(port) ?? /** @type {Field} */ (fields.get(port)).read(input).catch(named);
    started.set(port, value);
    return value;
  };
  return Object.fromEntries(await Promise.all([...fields.keys()].map(async (port) => [port.name, await input(port)])));
}

/**
 * @param {Record<string, Tensor>} outputs
 * @param {Page} page
 */
function showOutputs(outputs, page) {
  const draw = (/** @type {[string, Tensor]} */ [name, tensor]) => {
    const views = [...imageViews(name, tensor), ...classViews(name, tensor, page), numbersView(tensor)];
    return panel(signature({ name, ...tensor }), views, (view) => [view.draw()]);
  };
  element("output").replaceChildren(...Object.entries(outputs).map(draw));
}

/**
 * @param {Model} model
 * @param {Page} page
 */
function offerTensors(model, page) {
  const menu = element("function");
  menu.append(...model.functions.map(({ name }, index) => new Option(name, `${index}`, false, name === "main")));
  element("functions").hidden = model.functions.length < 2;
  const chosen = () => model.functions[Number(menu.value)];
  let fields = showInputs(chosen(), page);
  menu.onchange = () => (fields = showInputs(chosen(), page));

  /** A function's first run also pays for compiling its kernels. */
  const haveRun = new Set();
  offer("tensors", async () => {
    const { name } = chosen();
    say(`Running on ${model.device}…`);
    try {
      const inputs = await readInputs(fields);
      await breathe(20);
      const start = performance.now();
      const outputs = await model.run(inputs, name);
      report(haveRun.has(name) ? "Run" : "First run", performance.now() - start);
      if (!haveRun.has(name)) report("Run", "run again to see");
      haveRun.add(name);
      showOutputs(outputs, page);
    } finally {
      say(`Ready, on ${model.device}`);
    }
  });
}

/** @returns {Promise<Model>} */
async function loadModel() {
  const [device, start] = [new URLSearchParams(location.search).get("device"), performance.now()];
  const model = await load({
    device: device === "webgpu" || device === "wasm" ? device : undefined,
    onProgress(loaded, total) {
      Object.assign(element("progress"), { max: total || 1, value: total ? loaded : 1 });
      say(`Loading: ${(loaded / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB`);
    },
  });
  report("Load", performance.now() - start);
  return model;
}

/** @returns {Promise<Page>} */
async function loadPage() {
  const response = await fetch(new URL("page.json", import.meta.url), { cache: "no-cache" });
  if (!response.ok) throw new Error(`${response.url}: ${response.status} ${response.statusText}`);
  return response.json();
}

try {
  say("Loading");
  element("progress").hidden = false;
  const [page, model] = [await loadPage(), await loadModel()];
  say(`Ready, on ${model.device}`);
  if (model.tokenizer) offerPrompt(model);
  else offerTensors(model, page);
} catch (error) {
  say("The model did not load.");
  fail(error);
}
element("progress").hidden = true;
