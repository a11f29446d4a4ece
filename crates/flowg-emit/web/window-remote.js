// The link to a program that `flowg run --ui` runs. `flowg-serve/src/window/routes.rs` is its other end.

import { Queue } from "./window-queue.js";
import { fail, openWindow } from "./window.js";

/** @import { Frame } from "./window-types.js" */

const ARRAYS = {
  bool: Uint8Array, i8: Int8Array, u8: Uint8Array, i16: Int16Array, u16: Uint16Array, i32: Int32Array, u32: Uint32Array,
  i64: BigInt64Array, u64: BigUint64Array, f32: Float32Array, f64: Float64Array,
};
const ALIGNMENT = 8;

/** @type {(path: string, options?: RequestInit) => Promise<Response>} */
async function ask(path, options) {
  const response = await fetch(path, options).catch(() => undefined);
  if (!response || response.status === 410) throw new Error("The program has ended.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/**
 * The length of a head in JSON, that head, and the arrays that it lists.
 * @type {(buffer: ArrayBuffer) => Frame}
 */
function decoded(buffer) {
  let end = 4 + new DataView(buffer).getUint32(0, true);
  /** @type {Frame} */
  const frame = JSON.parse(new TextDecoder().decode(buffer.slice(4, end)));
  for (const array of frame.contents.flatMap(({ arrays }) => arrays)) {
    const [type, start] = [ARRAYS[/** @type {keyof ARRAYS} */ (array.dtype)], Math.ceil(end / ALIGNMENT) * ALIGNMENT];
    array.data = new type(buffer, start, array.shape.reduce((count, length) => count * length, 1));
    end = start + array.data.byteLength;
  }
  return frame;
}

openWindow(async () => {
  const { name, window: layout, values } = await (await ask("layout")).json();
  const queue = new Queue(layout.slots);
  /**
   * Requests go one at a time, since connections could overtake one another.
   * @type {Promise<unknown>}
   */
  let sent = Promise.resolve();
  const send = async () => {
    const write = queue.writes.shift();
    if (write) await ask(`slots/${write.slot}`, { method: "POST", body: write.words });
  };
  return {
    name,
    layout,
    values,
    write(slot, words) {
      queue.push(slot, words);
      sent = sent.then(send).catch(fail);
    },
    command: async (name) => void (await (sent = sent.then(() => ask(`commands/${name}`, { method: "POST" })).catch(fail))),
    frame: async (after) => decoded(await (await ask(`frames/${after}`)).arrayBuffer()),
    chain: async () => (await sent.then(() => ask("chain"))).json(),
  };
});
