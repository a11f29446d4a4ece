// Runs a plan on WebGPU.

import { request } from "./features.js";
import { STATE_REGIONS, evaluate, hasEnded, within } from "./sizes.js";
import { stream } from "./weights.js";

/** @import { Device, Entry, Files, Manifest, Progress, Repeat, Sizes } from "./plan.js" */
/** @typedef {{ step: number, pipeline: GPUComputePipeline, bound: GPUBindGroup, groups: number[], indirect?: number, work: number }} Dispatch */
/** @typedef {{ dispatches: Dispatch[], scalars: GPUBuffer, mapped: GPUBuffer, results: number[][] }} Chain */

/** Kernels may read a buffer up to the next multiple of this, and each step's scalars start at one. */
const ALIGNMENT = 256;
/** The most steps that copies of loops add to a submit. */
const REPEATED_STEPS = 1 << 14;
/** How many sets of sizes stay bound. */
const KEPT_CHAINS = 8;
/** After a piece of weights this large, the upload waits for the device. */
const AWAITED_BYTES = 1 << 20;
/** The operations in one submit, with a byte as eight: half a second of a slow GPU, whose watchdog allows two. */
const SUBMIT_WORK = 25e9;

/** @type {(value: number, unit: number) => number} */
const roundUp = (value, unit) => Math.ceil(value / unit) * unit;

/**
 * @param {GPUAdapter} adapter
 * @param {Manifest} plain
 * @param {Files} file
 * @param {Sizes} fixed
 * @param {Progress} onProgress
 * @returns {Promise<Device>}
 */
export async function open(adapter, plain, file, fixed, onProgress) {
  const { gpu, hasAll } = await request(adapter, plain.fast ?? []);
  const features = (hasAll && plain.fast) || [];
  /** @type {Manifest} */
  const manifest = features.length ? await (await file("fast.json")).json() : plain;
  const name = `WebGPU ${adapter.info?.vendor ?? ""} ${adapter.info?.architecture ?? ""}`.trim();
  const device = new WebGpu(gpu, manifest, file, features.length ? `${name} with ${features.join(", ")}` : name);
  try {
    await device.checked(async () => {
      manifest.plan.buffers.forEach(({ region }, index) => region === "registers" || device.reserve(index, fixed));
      await stream(manifest, file, onProgress, (buffer, offset, piece) => device.write(buffer, offset, piece));
    });
  } catch (error) {
    gpu.destroy();
    throw error;
  }
  return device;
}

/** @implements {Device} */
class WebGpu {
  /** @type {GPUBuffer[]} */
  #buffers = [];
  /** @type {Promise<GPUComputePipeline>[]} */
  #pipelines = [];
  /** @type {Map<string, Chain>} */
  #chains = new Map();
  #lost = "";

  /**
   * @param {GPUDevice} gpu
   * @param {Manifest} manifest
   * @param {Files} file
   * @param {string} name
   */
  constructor(gpu, manifest, file, name) {
    this.gpu = gpu;
    this.plan = manifest.plan;
    this.kernels = manifest.kernels ?? "kernels";
    this.file = file;
    this.name = name;
    gpu.lost.then(({ message }) => (this.#lost ||= `the device was lost: ${message}`));
  }

  /**
   * WebGPU reports most errors on the side and goes on with zeros; this makes them exceptions.
   * @template T
   * @param {() => Promise<T>} job
   * @returns {Promise<T>}
   */
  async checked(job) {
    const kinds = /** @type {const} */ (["out-of-memory", "internal", "validation"]);
    kinds.forEach((kind) => this.gpu.pushErrorScope(kind));
    const result = job();
    await Promise.allSettled([result]);
    const errors = await Promise.all(kinds.map(() => this.gpu.popErrorScope().catch(() => null)));
    const cause = this.#lost || errors.findLast((error) => error)?.message;
    if (cause) {
      // What was made since may be invalid.
      this.#lost ||= cause;
      throw new Error(`WebGPU: ${cause}`);
    }
    return result;
  }

  /**
   * Makes a buffer of the plan large enough for these sizes.
   * @param {number} index
   * @param {Sizes} sizes
   */
  reserve(index, sizes) {
    const { name, bytes } = this.plan.buffers[index];
    const most = Math.min(this.gpu.limits.maxBufferSize, this.gpu.limits.maxStorageBufferBindingSize, 2 ** 32 - 1);
    const size = roundUp(within(bytes, sizes, most - (most % ALIGNMENT), name) || 1, ALIGNMENT);
    if (this.#buffers[index]?.size >= size) return;
    if (this.#buffers[index]) {
      this.#buffers[index].destroy();
      this.#forget(0);
    }
    const { STORAGE, INDIRECT, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.#buffers[index] = this.gpu.createBuffer({ size, usage: STORAGE | INDIRECT | COPY_SRC | COPY_DST });
  }

  /** @param {number} kept */
  #forget(kept) {
    for (const [key, { scalars, mapped }] of [...this.#chains].reverse().slice(kept)) {
      [scalars, mapped].forEach((buffer) => buffer.destroy());
      this.#chains.delete(key);
    }
  }

  /**
   * @param {number} buffer
   * @param {number} offset
   * @param {Uint8Array<ArrayBuffer>} piece
   */
  async write(buffer, offset, piece) {
    this.gpu.queue.writeBuffer(this.#buffers[buffer], offset, piece);
    if (piece.length >= AWAITED_BYTES) await this.gpu.queue.onSubmittedWorkDone();
  }

  /**
   * @param {number} kernel
   * @returns {Promise<GPUComputePipeline>}
   */
  #pipeline(kernel) {
    const make = async () => {
      const label = this.plan.kernels[kernel].name;
      const module = this.gpu.createShaderModule({ label, code: await (await this.file(`${this.kernels}/${label}.wgsl`)).text() });
      return this.gpu.createComputePipelineAsync({ label, layout: "auto", compute: { module } });
    };
    return (this.#pipelines[kernel] ??= make().catch((error) => {
      delete this.#pipelines[kernel];
      throw error;
    }));
  }

  /**
   * An entry at given sizes, with its arguments bound and its loops written out.
   * @param {Entry} entry
   * @param {Sizes} sizes
   * @returns {Promise<Chain>}
   */
  async #chain(entry, sizes) {
    const { gpu } = this;
    const read = [...entry.outputs, ...(entry.steering ? [entry.steering] : [])].map(({ buffer }) => buffer);
    const used = new Set([...entry.inputs.map(({ buffer }) => buffer), ...entry.steps.flatMap(({ buffers }) => buffers), ...read]);
    used.forEach((index) => this.reserve(index, sizes));

    const most = gpu.limits.maxComputeWorkgroupsPerDimension;
    const steps = entry.steps
      .map((step, number) => ({ ...step, number, groups: step.groups.map((count) => within(count, sizes, most, step.name)) }))
      .filter(({ groups }) => !groups.includes(0))
      .map((step) => ({ ...step, scalars: step.scalars.map((scalar) => within(scalar, sizes, 2 ** 32 - 1, step.name)) }));
    const pipelines = await Promise.all(steps.map(({ kernel }) => this.#pipeline(kernel)));
    const room = steps.map(({ scalars }) => roundUp(4 * scalars.length, ALIGNMENT));
    const words = new Uint32Array(room.reduce((sum, bytes) => sum + bytes, ALIGNMENT) / 4);
    const scalars = gpu.createBuffer({ size: words.byteLength, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });
    let offset = 0;
    const once = steps.map(({ name, number, buffers, lengths, groups, indirect, scalars: values, operations, bytes: traffic }, index) => {
      const bytes = lengths?.map((length) => roundUp(within(length, sizes, 2 ** 32 - 1, name) || 1, 4));
      /** @type {GPUBufferBinding[]} */
      const resources = buffers.map((buffer, at) => ({ buffer: this.#buffers[buffer], size: bytes?.[at] }));
      if (values.length) resources.push({ buffer: scalars, offset, size: room[index] });
      words.set(values, offset / 4);
      offset += room[index];
      const [pipeline, entries] = [pipelines[index], resources.map((resource, binding) => ({ binding, resource }))];
      const work = evaluate(operations, sizes) + 8 * evaluate(traffic, sizes);
      return { work, step: number, pipeline, bound: gpu.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }), groups, indirect };
    });
    gpu.queue.writeBuffer(scalars, 0, words);

    let dispatches = once;
    const repeats = entry.steering?.repeats ?? [];
    /**
     * A pass over a loop's steps takes one iteration of one inner loop.
     * @type {(repeat: Repeat) => number}
     */
    const passes = ({ times, inner = [] }) => evaluate(times, sizes) * (inner.reduce((sum, own) => sum + passes(own), 0) || 1);
    for (const repeat of repeats) {
      const span = repeat.steps;
      const iteration = once.filter(({ step }) => step >= span.start && step < span.end);
      const copies = Math.min(passes(repeat), Math.floor(REPEATED_STEPS / repeats.length / (iteration.length || 1)));
      const at = dispatches.filter(({ step }) => step < span.end).length;
      dispatches = dispatches.slice(0, at).concat(Array(Math.max(copies - 1, 0)).fill(iteration).flat(), dispatches.slice(at));
    }

    let end = 0;
    const results = read.map((buffer) => [buffer, end, (end += roundUp(evaluate(this.plan.buffers[buffer].bytes, sizes), 4))]);
    const mapped = gpu.createBuffer({ size: end || 4, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    return { dispatches, scalars, mapped, results };
  }

  /**
   * Submits the steps from `first` on, and gives the bytes of the outputs and then of the control buffer.
   * @param {Chain} chain
   * @param {Entry} entry
   * @param {number} first
   * @returns {Promise<ArrayBuffer[]>}
   */
  async #submit({ dispatches, mapped, results }, { steering }, first) {
    /** @type {GPUCommandBuffer[]} */
    const earlier = [];
    let encoder = this.gpu.createCommandEncoder();
    let [pass, taken] = [encoder.beginComputePass(), 0];
    for (const { step, pipeline, bound, groups, indirect, work } of dispatches) {
      if (step < first) continue;
      if (taken > 0 && taken + work > SUBMIT_WORK) {
        pass.end();
        earlier.push(encoder.finish());
        encoder = this.gpu.createCommandEncoder();
        [pass, taken] = [encoder.beginComputePass(), 0];
      }
      taken += work;
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bound);
      if (steering && indirect !== undefined) pass.dispatchWorkgroupsIndirect(this.#buffers[steering.buffer], 4 * indirect);
      else pass.dispatchWorkgroups(groups[0], groups[1], groups[2]);
    }
    pass.end();
    for (const [buffer, start, end] of results) encoder.copyBufferToBuffer(this.#buffers[buffer], 0, mapped, start, end - start);
    // A submit that failed must not look like a loop that has yet to end.
    this.gpu.pushErrorScope("validation");
    [...earlier, encoder.finish()].forEach((commands) => this.gpu.queue.submit([commands]));
    const [error] = await Promise.all([this.gpu.popErrorScope(), mapped.mapAsync(GPUMapMode.READ)]);
    const all = mapped.getMappedRange();
    const bytes = results.map(([, start, end]) => all.slice(start, end));
    mapped.unmap();
    if (error) throw new Error(`WebGPU: ${error.message}`);
    return bytes;
  }

  /** @type {Device["run"]} */
  run(entry, inputs, sizes) {
    return this.checked(async () => {
      const key = JSON.stringify([entry.name, ...sizes]);
      const chain = this.#chains.get(key) ?? (await this.#chain(entry, sizes));
      this.#chains.delete(key);
      this.#chains.set(key, chain);
      this.#forget(KEPT_CHAINS);
      entry.inputs.forEach(({ buffer }, index) => {
        const words = inputs[index].length % 4 ? new Uint8Array(roundUp(inputs[index].length, 4)) : inputs[index];
        if (words !== inputs[index]) words.set(inputs[index]);
        this.gpu.queue.writeBuffer(this.#buffers[buffer], 0, words);
      });
      const { steering } = entry;
      if (!steering) return this.#submit(chain, entry, 0);
      this.gpu.queue.writeBuffer(this.#buffers[steering.buffer], 0, new Uint32Array(1));
      for (let first = 0; ; first = steering.resume) {
        const results = await this.#submit(chain, entry, first);
        if (hasEnded(steering, new Uint32Array(results[entry.outputs.length]), sizes)) return results;
      }
    });
  }

  /** @type {Device["read"]} */
  read(buffer, bytes) {
    return this.checked(async () => {
      const mapped = this.gpu.createBuffer({ size: roundUp(bytes || 1, 4), usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
      const encoder = this.gpu.createCommandEncoder();
      encoder.copyBufferToBuffer(this.#buffers[buffer], 0, mapped, 0, mapped.size);
      this.gpu.queue.submit([encoder.finish()]);
      await mapped.mapAsync(GPUMapMode.READ);
      const copy = mapped.getMappedRange().slice(0, bytes);
      mapped.destroy();
      return copy;
    });
  }

  reset() {
    const encoder = this.gpu.createCommandEncoder();
    this.plan.buffers.forEach(({ region }, index) => STATE_REGIONS.includes(region) && encoder.clearBuffer(this.#buffers[index]));
    this.gpu.queue.submit([encoder.finish()]);
  }

  destroy() {
    this.#lost = "the model was destroyed";
    this.gpu.destroy();
  }
}
