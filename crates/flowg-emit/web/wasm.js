// Runs a plan on model.wasm. Its memory holds the module's own tables, then weights and state, then working buffers.

import { hasEnded, within } from "./sizes.js";
import { stream } from "./weights.js";

/** @import { Device, Files, Manifest, Progress, Sizes } from "./plan.js" */

const PAGE = 1 << 16;
/** Kernels may read a buffer up to the next multiple of this. */
const ALIGNMENT = 256;
const MOST_BYTES = 2 ** 32 - 1;

/**
 * @param {Manifest} manifest
 * @param {Files} file
 * @param {Sizes} fixed
 * @param {Progress} onProgress
 * @returns {Promise<Device>}
 */
export async function open(manifest, file, fixed, onProgress) {
  const { plan } = manifest;
  const memory = new WebAssembly.Memory({ initial: manifest.pages ?? 1 });
  const { instance } = await WebAssembly.instantiate(await (await file("model.wasm")).arrayBuffer(), { env: { memory } });
  const kernels = plan.kernels.map(({ name }) => /** @type {(...words: number[]) => void} */ (instance.exports[name]));
  /** @type {{ start: number, bytes: number }[]} */
  const places = [];

  /**
   * Lays buffers out from `start` on, and gives their end.
   * @param {Iterable<number>} buffers
   * @param {Sizes} sizes
   * @param {number} start
   * @returns {number}
   */
  function place(buffers, sizes, start) {
    const aligned = (/** @type {number} */ address) => Math.ceil(address / ALIGNMENT) * ALIGNMENT;
    for (const index of buffers) {
      places[index] = { start: aligned(start), bytes: within(plan.buffers[index].bytes, sizes, MOST_BYTES, plan.buffers[index].name) };
      start = places[index].start + places[index].bytes;
    }
    const end = aligned(start) + ALIGNMENT;
    if (end > MOST_BYTES) throw new RangeError(`the model needs ${end} bytes, and WebAssembly has 4 GiB`);
    memory.grow(Math.max(0, Math.ceil(end / PAGE) - memory.buffer.byteLength / PAGE));
    return end;
  }

  const bytesOf = (/** @type {number} */ buffer) => new Uint8Array(memory.buffer, places[buffer].start, places[buffer].bytes);
  const inRegion = (/** @type {string} */ region) => [...plan.buffers.keys()].filter((index) => plan.buffers[index].region === region);
  const args = memory.buffer.byteLength;
  const most = plan.entries.flatMap(({ steps }) => steps).reduce((most, step) => Math.max(most, step.buffers.length + step.scalars.length), 0);
  const lasting = place([...inRegion("heap"), ...inRegion("globals"), ...inRegion("control")], fixed, args + 4 * most);
  await stream(manifest, file, onProgress, (buffer, offset, piece) => new Uint8Array(memory.buffer).set(piece, places[buffer].start + offset));
  let destroyed = false;

  return {
    name: "WebAssembly",
    plan,
    async run({ steps, steering, inputs: ports, outputs }, inputs, sizes) {
      if (destroyed) throw new Error("the model was destroyed");
      const used = [...ports, ...outputs, ...(steering ? [steering] : [])].map(({ buffer }) => buffer);
      const all = new Set(used.concat(steps.flatMap(({ buffers }) => buffers)));
      place([...all].filter((index) => plan.buffers[index].region === "registers"), sizes, lasting);
      ports.forEach(({ buffer }, index) => bytesOf(buffer).set(inputs[index]));
      const words = new Uint32Array(memory.buffer);
      const status = words.subarray(steering ? places[steering.buffer].start / 4 : 0);
      if (steering) status[0] = 0;
      const dispatches = steps.map(({ name, kernel, buffers, scalars, groups: counts, indirect }) => {
        const groups = counts.map((count) => within(count, sizes, MOST_BYTES, name));
        const given = groups.includes(0) ? [] : scalars.map((scalar) => within(scalar, sizes, MOST_BYTES, name));
        return { kernel: kernels[kernel], groups, indirect, values: [...buffers.map((buffer) => places[buffer].start), ...given] };
      });
      for (let first = 0; ; first = steering.resume) {
        for (const { kernel, groups, indirect, values } of dispatches.slice(first)) {
          words.set(values, args / 4);
          kernel(args, ...(indirect === undefined ? groups : status.subarray(indirect, indirect + 3)));
        }
        if (!steering || hasEnded(steering, status, sizes)) return outputs.map(({ buffer }) => bytesOf(buffer).slice().buffer);
      }
    },
    read: async (buffer, bytes) => bytesOf(buffer).slice(0, bytes).buffer,
    write: async (buffer, offset, piece) => new Uint8Array(memory.buffer).set(piece, places[buffer].start + offset),
    reset: () => inRegion("globals").forEach((buffer) => bytesOf(buffer).fill(0)),
    destroy: () => void (destroyed = true),
  };
}
