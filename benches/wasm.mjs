// A BERT-like model as flowg's WebAssembly beside onnxruntime-web, in Node on one thread, the two taking turns.
//
//     npm install --prefix target/tools/ort-web onnxruntime-web
//     flowg compile minilm.onnx --emit wasm --dim batch_size=1 --dim sequence_length=128
//     node benches/wasm.mjs minilm.onnx minilm.wasm

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { pathToFileURL } from "node:url";

const [LENGTH, WARM_UP, TURNS] = [128, 8, 61];
const [onnx, folder] = process.argv.slice(2);

const ort = createRequire(new URL("../target/tools/ort-web/", import.meta.url))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(onnx), { executionProviders: ["wasm"] });
const model = await (await import(pathToFileURL(resolve(folder, "model.js")).href)).load();

/** @type {(name: string, position: number) => number} */
const element = (name, position) => (name === "input_ids" ? 1000 + 37 * position : name === "attention_mask" ? 1 : 0);
/** @type {(make: (data: BigInt64Array) => unknown) => object} */
const inputs = (make) =>
  Object.fromEntries(session.inputNames.map((name) => [name, make(BigInt64Array.from({ length: LENGTH }, (_, i) => BigInt(element(name, i))))]));
const runs = {
  flowg: () => model.run(inputs((data) => ({ shape: [1, LENGTH], data }))),
  "onnxruntime-web": () => session.run(inputs((data) => new ort.Tensor("int64", data, [1, LENGTH]))),
};

const [ours, theirs] = [await runs.flowg(), await runs["onnxruntime-web"]()].map((outputs) => outputs[session.outputNames[0]].data);
const error = ours.reduce((most, value, index) => Math.max(most, Math.abs(value - theirs[index])), 0);
if (ours.length !== theirs.length || !(error < 1e-3)) throw new Error(`the outputs differ by ${error}`);

// Processor time, so that other work on the machine counts for neither.
const times = Object.values(runs).map(() => []);
for (let turn = 0; turn < WARM_UP + TURNS; turn++) {
  for (const [index, run] of Object.values(runs).entries()) {
    const start = process.cpuUsage();
    await run();
    const { user, system } = process.cpuUsage(start);
    if (turn >= WARM_UP) times[index].push((user + system) / 1000);
  }
}
const [mine, peer] = times.map((samples) => samples.sort((a, b) => a - b)[TURNS >> 1]);
console.log(`flowg ${mine.toFixed(1)} ms, onnxruntime-web ${ort.env.versions.web} ${peer.toFixed(1)} ms: ${(peer / mine).toFixed(2)} times as fast`);
