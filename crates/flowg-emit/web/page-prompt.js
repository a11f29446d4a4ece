// The form for a language model.

import { breathe, element, make, offer, report, say } from "./page-form.js";

/** @import { Model } from "./model.js" */

/** @param {Model} model */
export function offerPrompt(model) {
  offer("text", async () => {
    const [stop, answer] = [new AbortController(), make("div", { id: "answer" })];
    const [maxTokens, temperature] = [element("tokens").valueAsNumber, element("temperature").valueAsNumber];
    const pieces = model.generate(element("prompt").value, { maxTokens, temperature, raw: element("raw").checked, signal: stop.signal });
    Object.assign(element("stop"), { disabled: false, onclick: () => stop.abort() });
    say(`Running on ${model.device}…`);
    await breathe(20);
    let [count, start] = [0, performance.now()];
    try {
      for await (const piece of pieces) {
        answer.append(piece);
        if (count++ === 0) {
          element("output").append(answer);
          report("First token", performance.now() - start);
          start = performance.now();
        } else report("Tokens", `${count}, at ${((1000 * (count - 1)) / (performance.now() - start)).toFixed(1)} a second`);
        await breathe();
      }
    } catch (error) {
      if (!stop.signal.aborted) throw error;
    } finally {
      element("stop").disabled = true;
      say(`Ready, on ${model.device}`);
    }
  });
}
