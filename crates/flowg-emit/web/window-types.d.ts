/** A Lux program's window, as `flowg-lux/src/window.rs` stores it, and the link between its page and its runs. */
import type { DType, Tensor } from "./model.js";

/** A value that has arrays of a run in it, each by the number of its output. */
export interface Datum {
  Text?: string;
  Number?: number;
  Array?: [number, string | { Texts?: string[] }];
  Message?: [Datum, number | null][];
  List?: Datum[];
  Tuple?: Datum[];
  Record?: [string, Datum][];
}

export interface Widget {
  kind: string;
  label: string;
  parent: number | null;
  /** What `std/ui.lux` gives its kind. */
  options: any;
  slot: number | null;
  texts: Datum[];
  arrays: number[];
}

export interface Slot {
  name: string;
  words: number;
  /** How many of the first words last for one run. */
  events: number;
  dtype: DType | null;
}

export interface Layout {
  title: string | null;
  rate: number | null;
  widgets: Widget[];
  slots: Slot[];
  stages: { name: string; slot: number | null }[];
}

export interface Content {
  texts: string[][];
  arrays: Tensor[];
}

export interface Frame {
  run: number;
  /** One for each widget. */
  contents: Content[];
}

export interface Header {
  runs: number;
  norm: number | string;
  maxAbs: number | string;
  ticks: number;
  status: number;
  fill: number;
}

/** Joules are those of one run, on average. */
export interface Chain {
  device: string;
  runs: number;
  seconds: number;
  notice: string | null;
  isPaused: boolean;
  joules?: number;
  isMeasured?: boolean;
  stages: { header: Header | null; joules?: number; isAwake: boolean | null }[];
}

export type Command = "pause" | "resume" | "step" | "end";

export interface Link {
  name: string;
  layout: Layout;
  /** The bytes that each slot held when the page opened, if known. */
  values: number[][];
  /** Writes reach the program in order. */
  write(slot: number, words: Int32Array<ArrayBuffer>): void;
  /** The latest frame, once there is one after that run. */
  frame(after: number): Promise<Frame>;
  chain(): Promise<Chain>;
  command(name: Command): Promise<void>;
}

/** An input's slot. `first` has zeros while it is at its default. */
export interface Port {
  slot: Slot;
  first: Int32Array<ArrayBuffer>;
  write(words: Int32Array<ArrayBuffer>): void;
}

export interface View {
  element: HTMLElement;
  show(content: Content): void;
}
