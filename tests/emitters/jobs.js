// What the tests drive, in a page or in Node: it asks the server for a job, does it, and posts the result.

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array, int32: Int32Array,
  uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array, float16: Uint16Array, bfloat16: Uint16Array,
  float32: Float32Array,
};
const base64 = ({ buffer, byteOffset, byteLength }) =>
  btoa(Array.from(new Uint8Array(buffer, byteOffset, byteLength), (byte) => String.fromCharCode(byte)).join(""));

async function using(folder, options, job) {
  const model = await (await import(`${folder}/model.js`)).load({ device: "webgpu", ...options });
  try {
    return await job(model);
  } finally {
    model.destroy();
  }
}

async function until(condition) {
  while (!condition()) await new Promise((resolve) => setTimeout(resolve, 20));
}

const failure = (promise) => promise.then(() => "", (error) => error.message);

/** A file picker takes the path of a file on the server. */
async function fill(control, value) {
  if (control.type === "file") {
    const files = new DataTransfer();
    files.items.add(new File([await (await fetch(value)).blob()], value));
    control.files = files.files;
  } else control.value = value;
  control.dispatchEvent(new Event("change"));
}

async function readPage(page) {
  const all = (selector, read) => Promise.all([...page.querySelectorAll(selector)].map(read));
  const texts = ["name", "status", "inputs", "output", "error", "timings"].map((id) => [id, page.getElementById(id).textContent]);
  const { max, value } = page.getElementById("progress");
  const saved = async (link) => (link.onclick(), (await fetch(link.href)).json());
  return {
    ...Object.fromEntries(texts),
    title: page.title,
    loaded: value / max,
    ways: await all(".way", (menu) => menu.value),
    origins: Object.fromEntries(await all(".setting", ({ children }) => [children[1].name, children[2].textContent])),
    classes: await all("#output tr", ({ cells }) => [cells[0].textContent, cells[1].firstChild.value]),
    images: await all("#output canvas", (canvas) => canvas.toDataURL()),
    saved: await all("#output a", saved),
  };
}

const jobs = {
  /** What a language model runs on, and the logits of each token. */
  logits: ({ folder, features, tokens }) =>
    using(folder, { features }, async (model) => {
      const list = (data) => ({ shape: [data.length], data });
      const outputs = await model.run({ tokens: list(tokens), positions: list([...tokens.keys()]) }, "logits");
      return { device: model.device, logits: [...Object.values(outputs)[0].data] };
    }),
  /** Runs the model's first function on each set of inputs, of which it takes those that it has. */
  run: ({ folder, device, sizes, features, runs }) =>
    using(folder, { device, sizes, features }, async (model) => {
      const [{ inputs: ports, outputs }, results] = [model.functions[0], []];
      for (const given of runs) {
        const inputs = ports.map(({ name }, index) => {
          const { dtype, shape, data } = given[index];
          return [name, { shape, data: new ARRAYS[dtype](Uint8Array.from(atob(data), (c) => c.charCodeAt(0)).buffer) }];
        });
        const got = await model.run(Object.fromEntries(inputs));
        results.push(outputs.map(({ name }) => ({ ...got[name], data: base64(got[name].data) })));
      }
      return results;
    }),

  tokenize: ({ folder, texts }) =>
    using(folder, {}, ({ tokenizer }) =>
      texts.map((text) => {
        const ids = tokenizer.encode(text);
        const bytes = Uint8Array.from(ids.flatMap((id) => [...tokenizer.bytes(id)]));
        return { ids, text: new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes) };
      }),
    ),

  generate: ({ folder, sizes, requests }) =>
    using(folder, { sizes }, async (model) => {
      const texts = [];
      for (const { prompt, ...options } of requests) {
        texts.push(await Array.fromAsync(model.generate(prompt, options)).then((pieces) => pieces.join(""), String));
      }
      return texts;
    }),

  /** The error of each run, or else of loading. */
  refusals: ({ folder, options, runs }) =>
    using(folder, options, (model) => Promise.all(runs.map((inputs) => failure(model.run(inputs))))).catch((error) => [error.message]),

  /** Opens the folder's own page. For each round it fills in fields, presses the button, and reads what the page says. */
  async page({ folder, query = "", rounds }) {
    const frame = Object.assign(document.createElement("iframe"), { src: `${folder}/index.html${query}` });
    await new Promise((resolve) => document.body.append(Object.assign(frame, { onload: resolve })));
    const page = frame.contentDocument;
    await until(() => page.querySelector("form:not([hidden])") || page.querySelector("#error").textContent);
    const [button, said] = [page.querySelector("form:not([hidden]) button"), []];
    for (const fields of rounds) {
      for (const [selector, value] of Object.entries(fields)) await fill(page.querySelector(selector), value);
      button?.click();
      await until(() => !button?.disabled);
      said.push(await readPage(page));
    }
    frame.remove();
    return said;
  },
};

// In Node, the arguments are the server and the folder that it serves.
const [server = "/", root = ""] = globalThis.process?.argv.slice(2) ?? [];
for (let body = "null"; ; ) {
  const { job, ...request } = await (await fetch(server, { method: "POST", body })).json();
  body = JSON.stringify(await jobs[job]({ ...request, folder: root + request.folder }).then((value) => ({ value }), (error) => ({ error: error.stack ?? `${error}` })));
}
