// The page: a prompt for a language model, and inputs as JSON for any other. All of a model's text is set as text.

import { load } from "./model.js";

/** @import { Input, Model, Port, Tensor } from "./model.js" */

/** The most elements that are written out, of an input or of an output. */
const SHOWN = 64;
/** The length of a symbolic axis in an input that the page makes up. */
const USUAL_LENGTH = 2;

const element = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const say = (/** @type {string} */ text) => (element("status").textContent = text);
const fail = (/** @type {unknown} */ error) => (element("error").textContent = error instanceof Error ? error.message : `${error}`);

/**
 * Shows a form, and runs `job` whenever it is submitted.
 * @param {string} id
 * @param {() => Promise<void>} job
 */
function offer(id, job) {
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

/** @param {Model} model */
function offerText(model) {
  offer("text", async () => {
    const stop = new AbortController();
    const [maxTokens, temperature] = [element("tokens").valueAsNumber, element("temperature").valueAsNumber];
    const pieces = model.generate(element("prompt").value, { maxTokens, temperature, raw: element("raw").checked, signal: stop.signal });
    Object.assign(element("stop"), { disabled: false, onclick: () => stop.abort() });
    say(`${model.device}: reading the prompt`);
    let [count, start, summary] = [0, 0, model.device];
    try {
      for await (const piece of pieces) {
        element("output").append(piece);
        // WebAssembly holds this thread, so the page is given time to draw.
        await new Promise((resolve) => setTimeout(resolve));
        if (count++ === 0) start = performance.now();
        else say((summary = `${model.device}: ${count} tokens, ${((1000 * (count - 1)) / (performance.now() - start)).toPrecision(3)} a second`));
      }
    } catch (error) {
      if (!stop.signal.aborted) throw error;
    } finally {
      element("stop").disabled = true;
      say(summary);
    }
  });
}

/**
 * An input from JSON: nested lists, or `{"shape": [...], "fill": N}`.
 * @param {Port} port
 * @param {string} text
 * @returns {Input}
 */
function parse({ name, dtype }, text) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`input ${JSON.stringify(name)} is not JSON: ${error}`);
  }
  /** @type {number[]} */
  const shape = value?.shape ?? [];
  for (let list = value; Array.isArray(list); list = list[0]) shape.push(list.length);
  const numbers = value?.shape ? Array(shape.reduce((a, b) => a * b, 1)).fill(value.fill) : [value].flat(Infinity);
  if (numbers.some((number) => typeof number !== "number")) throw new Error(`input ${JSON.stringify(name)} must hold only numbers`);
  return { shape, data: dtype.endsWith("f16") ? Uint16Array.from(numbers, (number) => halfBits(dtype, number)) : numbers };
}

/**
 * The number that the bits of an f16 or a bf16 stand for.
 * @param {string} dtype
 * @param {number} bits
 * @returns {number}
 */
function halfValue(dtype, bits) {
  const [width, bias] = dtype === "f16" ? [10, 15] : [7, 127];
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits & 0x7fff) >> width, (bits % 2 ** width) / 2 ** width];
  if (exponent > 2 * bias) return fraction ? NaN : sign * Infinity;
  return sign * (Math.sign(exponent) + fraction) * 2 ** (Math.max(exponent, 1) - bias);
}

/**
 * The bits of the nearest finite f16 or bf16, by bisection, since bits rise with magnitude.
 * @param {string} dtype
 * @param {number} value
 * @returns {number}
 */
function halfBits(dtype, value) {
  const miss = (/** @type {number} */ bits) => Math.abs(value) - halfValue(dtype, bits);
  let bits = 0;
  for (let bit = 1 << 14; bit; bit >>= 1) if (miss(bits | bit) >= 0) bits |= bit;
  return (-miss(bits + 1) < miss(bits) ? bits + 1 : bits) | (value < 0 ? 0x8000 : 0);
}

/**
 * @param {string} name
 * @param {Tensor} tensor
 * @returns {string}
 */
function describe(name, { dtype, shape, data }) {
  const number = (/** @type {number | bigint} */ x) => (dtype.endsWith("f16") ? halfValue(dtype, Number(x)) : x);
  const shown = [...data.slice(0, SHOWN)].map(number).map((x) => (dtype.includes("f") ? Number(Number(x).toPrecision(6)) : x));
  return `${name}: ${dtype}[${shape.join(", ")}]\n${shown.join(", ")}${data.length > SHOWN ? ", …" : ""}`;
}

/** @param {Model} model */
function offerTensors(model) {
  const chosen = () => model.functions[Number(element("function").value)];
  const showInputs = () => {
    const labels = chosen().inputs.map(({ name, dtype, shape: dims }) => {
      const [label, box] = [document.createElement("label"), document.createElement("textarea")];
      const shape = dims.map((dim) => (typeof dim === "number" ? dim : USUAL_LENGTH));
      const isSmall = shape.every(Boolean) && shape.reduce((a, b) => a * b, 1) <= SHOWN;
      const nested = () => shape.reduceRight((inner, length) => Array(length).fill(inner), /** @type {unknown} */ (1));
      box.value = JSON.stringify(isSmall ? nested() : { shape, fill: 1 });
      label.append(`${name}: ${dtype}[${dims.join(", ")}]`, box);
      return label;
    });
    element("inputs").replaceChildren(...labels);
  };
  element("function").append(...model.functions.map(({ name }, index) => new Option(name, `${index}`, false, name === "main")));
  element("function").onchange = showInputs;
  showInputs();
  offer("tensors", async () => {
    const boxes = element("inputs").querySelectorAll("textarea");
    const inputs = Object.fromEntries(chosen().inputs.map((port, index) => [port.name, parse(port, boxes[index].value)]));
    const start = performance.now();
    const outputs = await model.run(inputs, chosen().name);
    say(`${model.device}: ${(performance.now() - start).toFixed(1)} ms`);
    element("output").textContent = Object.entries(outputs).map(([name, tensor]) => describe(name, tensor)).join("\n\n");
  });
}

try {
  say("Loading");
  element("progress").hidden = false;
  const device = new URLSearchParams(location.search).get("device");
  const model = await load({
    device: device === "webgpu" || device === "wasm" ? device : undefined,
    onProgress(loaded, total) {
      Object.assign(element("progress"), { max: total || 1, value: loaded });
      say(`Loading: ${(loaded / 1e6).toFixed(0)} of ${(total / 1e6).toFixed(0)} MB`);
    },
  });
  document.title = element("name").textContent = model.name;
  say(model.device);
  (model.tokenizer ? offerText : offerTensors)(model);
} catch (error) {
  say("The model did not load.");
  fail(error);
}
element("progress").hidden = true;
