/** A model that flowg compiled for the web. Serve this folder over HTTPS or from localhost. */

export type DType =
  | "bool" | "i8" | "u8" | "i16" | "u16" | "i32" | "u32" | "i64" | "u64" | "f16" | "bf16" | "f32" | "f64";

/** The array for a type. `bool` is a `Uint8Array`, and `f16` and `bf16` are their bits in a `Uint16Array`. */
export type Elements =
  | Int8Array | Uint8Array | Int16Array | Uint16Array | Int32Array | Uint32Array
  | BigInt64Array | BigUint64Array | Float32Array | Float64Array;

/** Dense and row-major. */
export interface Tensor {
  dtype: DType;
  shape: number[];
  data: Elements;
}

/** `data` is the type's array, or plain numbers for any type but `f16` and `bf16`. */
export interface Input {
  shape: number[];
  data: Elements | readonly (number | bigint)[];
}

/** A length is a number, or an expression over the model's symbols. */
export interface Port {
  name: string;
  dtype: DType;
  shape: (number | string)[];
}

export interface Signature {
  name: string;
  inputs: Port[];
  outputs: Port[];
}

export interface LoadOptions {
  /** Where the folder is; by default, where this module came from. */
  url?: string | URL;
  /** By default WebGPU, if the folder has kernels for it and there is a GPU, and else WebAssembly. */
  device?: "webgpu" | "wasm";
  /** Whether to use subgroups, `shader-f16` and packed dot products, where the adapter has all that the model can use. True by default. */
  features?: boolean;
  /** Values for symbols that no input's shape gives. A language model's context `C` is at most 2,048 by default. */
  sizes?: Record<string, number>;
  /** Told the bytes of weights that have arrived, and their total. */
  onProgress?: (loaded: number, total: number) => void;
}

export interface GenerateOptions {
  /** 256 by default. Generation also ends with the model's turn, or when the context is full. */
  maxTokens?: number;
  /** Continue the text as it is, and not as a user's message in the model's chat template. */
  raw?: boolean;
  /** 0, the default, takes the likeliest token. */
  temperature?: number;
  /** How many of the likeliest tokens are drawn from; 40 by default. */
  topK?: number;
  signal?: AbortSignal;
}

export interface Tokenizer {
  /** Only with `special` does a control token's spelling, such as `<|im_end|>`, become that token. */
  encode(text: string, special?: boolean): number[];
  /** The bytes that a token stands for. */
  bytes(token: number): Uint8Array;
}

export interface Model {
  readonly name: string;
  /** What it runs on. */
  readonly device: string;
  readonly functions: Signature[];
  /** Only a language model has one. */
  readonly tokenizer: Tokenizer | undefined;
  /** Runs a function: `main`, or else the first, unless one is named. Runs take effect in the order of the calls. */
  run(inputs: Record<string, Input>, name?: string): Promise<Record<string, Tensor>>;
  /** A language model's answer, one piece for each token. One generation runs at a time. */
  generate(prompt: string, options?: GenerateOptions): AsyncGenerator<string, void>;
  /** The bytes of the state slot of this name, after the runs already asked for. */
  readState(name: string): Promise<ArrayBuffer>;
  /** Overwrites that slot for the runs that follow. */
  writeState(name: string, data: ArrayBufferView): Promise<void>;
  /** Makes all state zero again. */
  reset(): Promise<void>;
  /** Frees the device's memory. */
  destroy(): void;
}

export function load(options?: LoadOptions): Promise<Model>;
