// The writes that wait for a program. `flowg-serve/src/window/inbox.rs` keeps its own by the same rules.

/** @import { Slot } from "./window-types.js" */
/** @typedef {{ slot: number, words: Int32Array<ArrayBuffer>, isEvent: boolean }} Write */

export class Queue {
  /** @type {Write[]} */
  writes = [];

  /** @param {Slot[]} slots */
  constructor(slots) {
    this.slots = slots;
  }

  /**
   * Queues a write in place of one that no run needs to see.
   * @param {number} slot
   * @param {Int32Array<ArrayBuffer>} words
   */
  push(slot, words) {
    const last = this.writes.findLastIndex((write) => write.slot === slot);
    if (last >= 0 && !this.writes[last].isEvent) this.writes.splice(last, 1);
    this.writes.push({ slot, words, isEvent: words.subarray(0, this.slots[slot].events).some(Boolean) });
  }

  /** The writes for one run: in order, up to the first that would hide an event. */
  take() {
    const hides = this.writes.findIndex(({ slot }, at) => this.writes.slice(0, at).some((write) => write.isEvent && write.slot === slot));
    return this.writes.splice(0, hides < 0 ? Infinity : hides);
  }
}
