/** The form of plan.json, and what the modules of this folder ask of one another. */
import type { DType } from "./model.js";

export type Dim = number | string;
export type Sizes = Map<string, number>;

export interface Port {
  name: string;
  dtype: DType;
  shape: Dim[];
  buffer: number;
}

export interface Step {
  name: string;
  kernel: number;
  buffers: number[];
  lengths?: Dim[];
  scalars: Dim[];
  groups: Dim[];
  indirect?: number;
  bytes: Dim;
  operations: Dim;
}

export interface Steering {
  buffer: number;
  end: number;
  resume: number;
  measured: string[];
  repeats: Repeat[];
  faults: string[];
}

export interface Entry {
  name: string;
  inputs: Port[];
  outputs: Port[];
  /** Whether the last input is a u32 of random bits. */
  entropy?: boolean;
  /** If given, a run has failed when its last output is an index into these. */
  assertions?: string[];
  steps: Step[];
  conditions: { value: Dim; fault: string }[];
  steering?: Steering;
}

export interface Plan {
  symbols: { name: string; min: number; max: number | null }[];
  buffers: { name: string; region: string; bytes: Dim }[];
  kernels: { name: string }[];
  entries: Entry[];
}

export type Metadata = Record<
  string,
  { int?: number; bool?: boolean; text?: string; ints?: number[]; floats?: (number | string)[]; texts?: string[] } | undefined
>;

export interface Manifest {
  format: string;
  version: number;
  plan: Plan;
  assumed: Dim[];
  /** The file that holds the weights, unless it is weights.bin. */
  file?: string;
  weights: { buffer: number; offset: number; bytes: number }[];
  /** Of memory, which a WebAssembly module keeps for itself. */
  pages?: number;
  /** The optional features of WebGPU that fast.json needs, if there is one. */
  fast?: string[];
  /** The folder of the kernels, unless it is kernels. */
  kernels?: string;
  metadata: Metadata;
}

export type Files = (name: string) => Promise<Response>;
export type Progress = (loaded: number, total: number) => void;

/** A model's memory and code on some device. It is never given a run before the last one has ended. */
export interface Device {
  name: string;
  /** What it runs, which has the same functions as the plan that it was opened with. */
  plan: Plan;
  /** Gives at least the bytes of each output, and adds the symbols that the run measured to `sizes`. */
  run(entry: Entry, inputs: Uint8Array<ArrayBuffer>[], sizes: Sizes): Promise<ArrayBuffer[]>;
  /** The first bytes of a buffer that outlives runs. */
  read(buffer: number, bytes: number): Promise<ArrayBuffer>;
  write(buffer: number, offset: number, piece: Uint8Array<ArrayBuffer>): Promise<void>;
  reset(): void;
  destroy(): void;
}

export interface Repeat {
  steps: { start: number; end: number };
  times: Dim;
  inner?: Repeat[];
}
