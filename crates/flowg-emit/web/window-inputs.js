// The widgets that take input. Each writes its slot in the form that `std/ui.lux` reads.

import { contextOf, make, rounded } from "./window-dom.js";

/** @import { Port, Widget } from "./window-types.js" */
/** @typedef {(widget: Widget, port: Port) => HTMLElement} Input */

/** @type {(port: Port) => Float32ArrayConstructor | Float64ArrayConstructor | Int32ArrayConstructor} */
const arrayOf = ({ slot }) => (slot.dtype === "f64" ? Float64Array : slot.dtype === "f32" ? Float32Array : Int32Array);

/**
 * A control's slot has a word that tells whether it is set, and then the value's bits.
 * @type {(port: Port, value: number) => void}
 */
const set = (port, value) => port.write(Int32Array.of(1, ...new Int32Array(arrayOf(port).of(value).buffer)));

/** @type {(widget: Widget, port: Port) => number} */
function firstValue({ options }, port) {
  if (!port.first[0]) return Number(options.value);
  const [value] = new (arrayOf(port))(port.first.slice(1).buffer);
  return port.slot.dtype === "f32" ? Number(value.toPrecision(7)) : value;
}

/** @type {(widget: Widget, ...parts: HTMLElement[]) => HTMLElement} */
const labelled = ({ label }, ...parts) => make("label", {}, make("span", { className: "label" }, label), ...parts);

/** @type {(type: string, widget: Widget, port: Port) => HTMLInputElement} */
function ranged(type, widget, port) {
  const isWhole = port.slot.dtype === "i32";
  const most = isWhole ? 2 ** 31 - 1 : port.slot.dtype === "f32" ? 3.4e38 : Number.MAX_VALUE;
  const { low, high, step } = widget.options;
  const bounds = { min: `${low ?? -most}`, max: `${high ?? most}`, step: `${step ?? (isWhole ? 1 : "any")}` };
  return make("input", { type, ...bounds, required: true, value: `${firstValue(widget, port)}` });
}

/** @type {(port: Port, bytes: Uint8Array) => void} */
function setBytes(port, bytes) {
  const words = new Int32Array(port.slot.words);
  words.set([1, bytes.length]);
  new Uint8Array(words.buffer).set(bytes, 8);
  port.write(words);
}

/** @type {(count: number, most: number) => string} */
const excess = (count, most) => (count > most ? `It has ${count} bytes, and the program takes up to ${most}.` : "");

/** @type {(widget: Widget, accept: string, take: (file: File) => Promise<void>) => HTMLElement} */
function picker(widget, accept, take) {
  const [input, fault] = [make("input", { type: "file", accept }), make("small", { className: "fault" })];
  input.onchange = () => {
    fault.textContent = "";
    for (const file of input.files ?? []) take(file).catch((error) => (fault.textContent = `${file.name}: ${error.message}`));
  };
  return labelled(widget, input, fault);
}

/** @type {Record<string, Input>} */
export const INPUTS = {
  slider(widget, port) {
    const input = ranged("range", widget, port);
    const spell = (/** @type {number} */ value) => (Number.isInteger(value) ? `${value}` : rounded(value));
    const output = make("output", {}, spell(firstValue(widget, port)));
    input.ariaLabel = widget.label;
    input.oninput = () => {
      output.textContent = spell(input.valueAsNumber);
      set(port, input.valueAsNumber);
    };
    return labelled(widget, output, input);
  },

  number(widget, port) {
    const input = ranged("number", widget, port);
    input.onchange = () => input.reportValidity() && set(port, input.valueAsNumber);
    return labelled(widget, input);
  },

  checkbox(widget, port) {
    const input = make("input", { type: "checkbox", checked: Boolean(firstValue(widget, port)) });
    input.onchange = () => set(port, Number(input.checked));
    return labelled(widget, input);
  },

  choice(widget, port) {
    const select = make("select");
    for (const name of widget.options.names) select.append(make("option", {}, `${name}`));
    select.selectedIndex = firstValue(widget, port);
    select.onchange = () => set(port, select.selectedIndex);
    return labelled(widget, select);
  },

  button: ({ label }, port) => make("button", { onclick: () => set(port, 1) }, label),

  colour(widget, port) {
    const input = make("input", { type: "color", value: `#${firstValue(widget, port).toString(16).padStart(6, "0")}` });
    input.oninput = () => set(port, parseInt(input.value.slice(1), 16));
    return labelled(widget, input);
  },

  entry(widget, port) {
    const [isSet, length] = port.first;
    const value = isSet ? new TextDecoder().decode(new Uint8Array(port.first.buffer, 8).slice(0, length)) : widget.options.value;
    const [input, fault] = [make("input", { type: "text", value }), make("small", { className: "fault" })];
    input.oninput = () => {
      const bytes = new TextEncoder().encode(input.value);
      fault.textContent = excess(bytes.length, widget.options.most);
      if (!fault.textContent) setBytes(port, bytes);
    };
    return labelled(widget, input, fault);
  },

  file: (widget, port) =>
    picker(widget, "", async (file) => {
      const fault = excess(file.size, widget.options.most);
      if (fault) throw new RangeError(fault);
      setBytes(port, new Uint8Array(await file.arrayBuffer()));
    }),

  picture: (widget, port) =>
    picker(widget, "image/*", async (file) => {
      const [{ width, height }, image] = [widget.options, await createImageBitmap(file)];
      const [context, scale] = [contextOf(make("canvas", { width, height })), Math.max(width / image.width, height / image.height)];
      Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
      const [across, down] = [scale * image.width, scale * image.height];
      context.drawImage(image, (width - across) / 2, (height - down) / 2, across, down);
      const words = new Int32Array(port.slot.words).fill(1, 0, 1);
      words.set(new Int32Array(context.getImageData(0, 0, width, height).data.buffer), 1);
      port.write(words);
    }),
};
