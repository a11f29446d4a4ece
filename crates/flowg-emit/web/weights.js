// Reading a file of weights.

/** @import { Files, Manifest, Progress } from "./plan.js" */

const PIECE_BYTES = 4 << 20;

/**
 * Streams the weights to `write`, so that no more than a piece of them is held on the way.
 * @param {Manifest} manifest
 * @param {Files} file
 * @param {Progress} onProgress
 * @param {(buffer: number, offset: number, piece: Uint8Array<ArrayBuffer>) => unknown} write
 */
export async function stream({ file: name = "weights.bin", weights }, file, onProgress, write) {
  const total = weights.reduce((sum, { bytes }) => sum + bytes, 0);
  const reader = (await file(name)).body?.getReader();
  const piece = new Uint8Array(Math.min(PIECE_BYTES, total));
  let arrived = new Uint8Array(0);
  const damaged = new Error(`${name} does not have the ${total} bytes that the plan lists`);
  onProgress(0, total);
  for (const { buffer, offset, bytes } of weights) {
    for (let start = 0; start < bytes; start += PIECE_BYTES) {
      const length = Math.min(PIECE_BYTES, bytes - start);
      for (let filled = 0; filled < length; ) {
        if (!arrived.length) {
          const next = (await reader?.read())?.value;
          if (!next) throw damaged;
          arrived = next;
        }
        const part = arrived.subarray(0, length - filled);
        piece.set(part, filled);
        [arrived, filled] = [arrived.subarray(part.length), filled + part.length];
      }
      await write(buffer, start, piece.subarray(0, length));
      onProgress(offset + start + length, total);
    }
  }
  if (arrived.length || (await reader?.read())?.value?.length) throw damaged;
}
