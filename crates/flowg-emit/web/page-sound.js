// A sound file as an input. The browser decodes and resamples it.

import { Settings, make } from "./page-form.js";
import { filled, isFloat } from "./page-numbers.js";

/** @import { Port } from "./model.js" */
/** @import { Field, Page, Way } from "./page-types.js" */

const SOUND_NAME = /audio|sound|speech|wav|pcm|samples|input_values/i;
/** A fixed axis that is shorter is not taken for samples. */
const LEAST_SAMPLES = 256;
const USUAL_RATE = 16000;
/** The rates that Web Audio requires of every browser. */
const [LEAST_RATE, MOST_RATE] = [8000, 96000];
/** What Transformers adds to the variance. */
const EPSILON = 1e-7;

/**
 * The mean of a file's channels.
 * @param {File} file
 * @param {number} rate
 * @returns {Promise<Float32Array>}
 */
async function decode(file, rate) {
  const sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await file.arrayBuffer()).catch(() => {
    throw new Error(`${file.name} is no sound that this browser can read`);
  });
  const samples = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    sound.getChannelData(channel).forEach((sample, index) => (samples[index] += sample / sound.numberOfChannels));
  }
  return samples;
}

/**
 * With a mean of 0 and a variance of 1.
 * @param {Float32Array} samples
 * @returns {Float32Array}
 */
function standardized(samples) {
  const mean = samples.reduce((sum, sample) => sum + sample, 0) / samples.length;
  const variance = samples.reduce((sum, sample) => sum + (sample - mean) ** 2, 0) / samples.length;
  return samples.map((sample) => (sample - mean) / Math.sqrt(variance + EPSILON));
}

/**
 * @param {Port} port
 * @param {Page} page
 * @returns {Field}
 */
function soundField(port, page) {
  const picker = make("input", { type: "file", accept: "audio/*", ariaLabel: port.name });
  const [player, remark] = [make("audio", { controls: true, hidden: true }), make("small")];
  const settings = new Settings(page, () => {});
  settings.add("rate", "Samples a second", USUAL_RATE);
  settings.add("samples", "Levels", "unchanged", ["unchanged", "standardized"]);
  picker.onchange = () => {
    URL.revokeObjectURL(player.src);
    [player.hidden, remark.textContent] = [!picker.files?.length, ""];
    if (picker.files?.length) player.src = URL.createObjectURL(picker.files[0]);
  };

  async function read() {
    if (!picker.files?.length) throw new Error("choose a sound file");
    const [rate] = settings.numbers("rate", 1, `a number from ${LEAST_RATE} to ${MOST_RATE}`, (x) => x >= LEAST_RATE && x <= MOST_RATE);
    const whole = await decode(picker.files[0], rate);
    const shape = port.shape.map((dim, axis) => (typeof dim === "number" ? dim : axis === port.shape.length - 1 ? whole.length : 1));
    const samples = new Float32Array(shape[shape.length - 1]);
    const used = whole.subarray(0, samples.length);
    samples.set(settings.text("samples") === "standardized" ? standardized(used) : used);
    const seconds = (/** @type {Float32Array} */ { length }) => `${(length / rate).toFixed(2)} s`;
    const change = whole.length > samples.length ? "cut" : whole.length < samples.length && "padded with silence";
    remark.textContent = `${seconds(whole)} of sound${change ? `, ${change} to the ${seconds(samples)} that the model takes` : ""}`;
    return { ...filled(port, shape, samples), filled: used.length };
  }

  return { nodes: [picker, player, remark, settings.node], read };
}

/**
 * @param {Port} port
 * @param {Port[]} inputs All of the function's.
 * @param {Page} page
 * @returns {Way[]}
 */
export function soundWays(port, inputs, page) {
  const holdsSamples = (/** @type {Port} */ { dtype, shape }) => {
    const [length, isMono] = [shape.at(-1) ?? 0, shape.length < 3 || (shape.length === 3 && shape[1] === 1)];
    return isFloat(dtype) && isMono && (typeof length === "string" || length >= LEAST_SAMPLES);
  };
  if (!holdsSamples(port)) return [];
  const isSuggested = SOUND_NAME.test(port.name) || (page.stated.rate !== undefined && inputs.find(holdsSamples) === port);
  return [{ name: "sound", isSuggested, field: () => soundField(port, page) }];
}
