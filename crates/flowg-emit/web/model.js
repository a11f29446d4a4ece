// The entry point of this folder; model.d.ts describes it.

import { STATE_REGIONS, bind, checkBounds, evaluate } from "./sizes.js";
import { generator } from "./text.js";
import { Tokenizer } from "./tokenizer.js";
import * as wasm from "./wasm.js";
import * as webgpu from "./webgpu.js";

/** @import { Elements, Input, LoadOptions, Model, Tensor } from "./model.js" */
/** @import { Entry, Manifest, Port } from "./plan.js" */

/** The context of a language model, unless it was trained for less or the caller names one. */
const USUAL_CONTEXT = 2048;

const ARRAYS = {
  bool: Uint8Array, i8: Int8Array, u8: Uint8Array, i16: Int16Array, u16: Uint16Array, i32: Int32Array, u32: Uint32Array,
  i64: BigInt64Array, u64: BigUint64Array, f16: Uint16Array, bf16: Uint16Array, f32: Float32Array, f64: Float64Array,
};

/** @type {(shape: number[]) => number} */
const count = (shape) => shape.reduce((product, length) => product * length, 1);

/**
 * An entry without the ports that the host serves itself.
 * @type {(entry: Entry) => Entry}
 */
const ownPorts = (entry) => ({
  ...entry,
  inputs: entry.entropy ? entry.inputs.slice(0, -1) : entry.inputs,
  outputs: entry.assertions ? entry.outputs.slice(0, -1) : entry.outputs,
});

/**
 * A copy of an input's bytes, since its run may have to wait for others.
 * @param {Port} port
 * @param {Input | undefined} input
 * @returns {Uint8Array<ArrayBuffer>}
 */
function bytesOf({ name, dtype }, input) {
  const refuse = (/** @type {string} */ cause) => new TypeError(`input ${JSON.stringify(name)} ${cause}`);
  if (!Array.isArray(input?.shape) || !input.data) throw refuse("is missing, or is no { shape, data }");
  const { shape, data } = input;
  const type = ARRAYS[dtype];
  if (data.length !== count(shape)) throw refuse(`has ${data.length} elements, but its shape [${shape}] has ${count(shape)}`);
  if (data.constructor.name === type.name) return new Uint8Array(/** @type {Elements} */ (data).slice().buffer);
  if (!Array.isArray(data) || dtype.endsWith("f16")) throw refuse(`is ${dtype}, so its data must be a ${type.name}`);
  const isInteger = dtype[0] !== "f";
  const elements = new type(data.length);
  data.forEach((value, index) => {
    const isWhole = typeof value === "bigint" || Number.isInteger(Number(value));
    if (isWhole || !isInteger) elements[index] = dtype === "i64" || dtype === "u64" ? BigInt(value) : Number(value);
    const fits = isWhole && elements[index] == value && (dtype !== "bool" || value < 2);
    if (isInteger && !fits) throw refuse(`is ${dtype}, which cannot hold ${value}`);
  });
  return new Uint8Array(elements.buffer);
}

/**
 * @param {LoadOptions} [options]
 * @returns {Promise<Model>}
 */
export async function load({ url, device: wanted, features = true, sizes = {}, onProgress = () => {} } = {}) {
  const folder = url ? new URL(`${url}`.replace(/\/?$/, "/"), globalThis.location?.href ?? import.meta.url) : new URL(".", import.meta.url);
  const file = async (/** @type {string} */ name) => {
    if (folder.protocol === "file:") {
      // Node's fetch reads no files. The name is no literal, so that bundlers for browsers pass over it.
      const { openAsBlob } = await import(["node", "fs"].join(":"));
      return new Response(await openAsBlob(new URL(name, folder)).catch(() => Promise.reject(new Error(`${folder}${name} cannot be read`))));
    }
    // Files are checked with the server, so that a cache never mixes two compilations.
    const response = await fetch(new URL(name, folder), { cache: "no-cache" });
    if (!response.ok) throw new Error(`${response.url}: ${response.status} ${response.statusText}`);
    return response;
  };
  /** @type {Manifest} */
  let manifest = await (await file("plan.json")).json();
  if (!["flowg-wgsl", "flowg-wasm"].includes(manifest.format) || manifest.version !== 1) {
    throw new Error(`${folder}plan.json is version ${manifest.version} of ${manifest.format}, which this module cannot run`);
  }
  const hasKernels = manifest.format === "flowg-wgsl";
  const adapter = hasKernels && wanted !== "wasm" && (await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" }));
  // An adapter that is itself software is far slower than the module.
  const gpu = adapter && (wanted === "webgpu" || !adapter.info?.isFallbackAdapter) && adapter;
  if (wanted === "webgpu" && !gpu) throw new Error("WebGPU needs a wgsl folder, a browser that has it, and HTTPS or localhost");
  if (hasKernels && !gpu) manifest = await (await file("fallback.json")).json();
  const { metadata } = manifest;
  const trained = metadata["llm.context_length"]?.int;
  /** @type {Record<string, number | undefined>} */
  const usual = trained ? { S: 1, C: Math.min(trained, USUAL_CONTEXT) } : {};
  const fixed = new Map(Object.entries(sizes));
  for (const { name, min, max } of manifest.plan.symbols) {
    const size = min === max ? min : Object.hasOwn(usual, name) ? usual[name] : undefined;
    if (size !== undefined && !fixed.has(name)) fixed.set(name, size);
  }
  checkBounds(manifest, fixed);
  const device = await (gpu ? webgpu.open(gpu, features ? manifest : { ...manifest, fast: [] }, file, fixed, onProgress) : wasm.open(manifest, file, fixed, onProgress));
  const { plan } = device;

  /** @type {Promise<unknown>} */
  let last = Promise.resolve();
  /** @type {<T>(job: () => T | Promise<T>) => Promise<T>} */
  const inTurn = (job) => (last = last.then(job, job));

  /** @type {Model["run"]} */
  async function run(inputs, name) {
    const entry = plan.entries.find((entry) => entry.name === (name ?? "main")) ?? (name === undefined && plan.entries[0]);
    if (!entry) throw new RangeError(`there is no function ${JSON.stringify(name)}`);
    const own = ownPorts(entry);
    const extra = Object.keys(inputs).find((key) => own.inputs.every((port) => port.name !== key));
    if (extra !== undefined) throw new RangeError(`there is no input ${JSON.stringify(extra)}`);
    const entropy = entry.inputs.slice(own.inputs.length).map(({ name }) => [name, { shape: [], data: [Math.floor(Math.random() * 2 ** 32)] }]);
    inputs = { ...inputs, ...Object.fromEntries(entropy) };
    const bytes = entry.inputs.map((port) => bytesOf(port, inputs[port.name]));
    const sizes = bind(manifest, entry, entry.inputs.map((port) => inputs[port.name].shape), fixed);
    const results = await inTurn(() => device.run(entry, bytes, sizes));
    const failure = entry.assertions?.[new Uint32Array(results[own.outputs.length], 0, 1)[0]];
    if (failure !== undefined) throw new RangeError(failure);
    /** @type {(port: Port, index: number) => [string, Tensor]} */
    const output = ({ name, dtype, shape: dims }, index) => {
      const shape = dims.map((dim) => evaluate(dim, sizes));
      return [name, { dtype, shape, data: new ARRAYS[dtype](results[index], 0, count(shape)) }];
    };
    return Object.fromEntries(own.outputs.map(output));
  }

  /** @type {(name: string) => [number, number]} */
  function slotOf(name) {
    const buffer = plan.buffers.findIndex((own) => own.name === name && STATE_REGIONS.includes(own.region));
    if (buffer < 0) throw new RangeError(`there is no state ${JSON.stringify(name)}`);
    return [buffer, evaluate(plan.buffers[buffer].bytes, fixed)];
  }

  /** @type {Model["writeState"]} */
  async function writeState(name, data) {
    const [[buffer, size], bytes] = [slotOf(name), new Uint8Array(data.buffer, data.byteOffset, data.byteLength)];
    if (bytes.length !== size) throw new RangeError(`the state ${JSON.stringify(name)} holds ${size} bytes, not ${bytes.length}`);
    const words = new Uint8Array(Math.ceil(size / 4) * 4);
    words.set(bytes);
    await inTurn(() => device.write(buffer, 0, words));
  }

  const tokenizer = metadata["llm.tokens.kinds"] && new Tokenizer(metadata);
  const described = (/** @type {Port[]} */ ports) => ports.map(({ name, dtype, shape }) => ({ name, dtype, shape }));
  return {
    name: metadata["general.name"]?.text ?? decodeURIComponent(folder.pathname.split("/").at(-2) || "model"),
    device: device.name,
    functions: plan.entries.map(ownPorts).map(({ name, inputs, outputs }) => ({ name, inputs: described(inputs), outputs: described(outputs) })),
    tokenizer,
    run,
    generate: generator(run, tokenizer, metadata, fixed.get("C") ?? 0),
    readState: (name) => inTurn(() => device.read(...slotOf(name))),
    writeState,
    reset: () => inTurn(() => device.reset()),
    destroy: () => device.destroy(),
  };
}
