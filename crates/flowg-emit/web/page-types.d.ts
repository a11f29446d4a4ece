/** The form of page.json, and what the modules of the page ask of one another. None of it is for other programs. */
import type { Input, Port } from "./model.js";

export interface Page {
  labels: string[];
  isMultiLabel: boolean;
  /** The outputs that a sigmoid gives. */
  sigmoids: string[];
  /** The settings that the model's files give, and which file does. */
  stated: Record<string, { value: number | number[] | string; source: string } | undefined>;
  /** Steps of preprocessing that those files ask for, and the page does not take. */
  omitted: string[];
  wordPiece: WordPiece | null;
  mostTokens: number | null;
}

export interface WordPiece {
  vocabulary: Record<string, number>;
  added: Record<string, number>;
  prefix: string;
  longestWord: number;
  lowercases: boolean;
  stripsAccents: boolean;
  unknown: number;
  padding: number;
  frame: [number, number];
}

/** One plane of 8-bit levels. */
export interface Plane {
  width: number;
  height: number;
  levels: Uint8ClampedArray;
}

/** An input. If it is padded, only the first `filled` places of its last axis count. */
export type Given = Input & { filled?: number };

/** The controls that give one input. */
export interface Field {
  nodes: Node[];
  /** `input` gives the value of another input. */
  read(input: (port: Port) => Promise<Given>): Promise<Given>;
}

/** A way to give an input. It is the one on show at first if the input suggests it. */
export interface Way {
  name: string;
  isSuggested: boolean;
  field(): Field;
}

/** A way to show an output. */
export interface View {
  name: string;
  isSuggested: boolean;
  draw(): Node;
}
