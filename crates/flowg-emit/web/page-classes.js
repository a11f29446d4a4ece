// An output as a classifier's likeliest classes.

import { make } from "./page-form.js";
import { isFloat, valuesOf } from "./page-numbers.js";

/** @import { Tensor } from "./model.js" */
/** @import { Page, View } from "./page-types.js" */

const SHOWN = 5;
/** How far from 1 the sum of probabilities may be: in 16-bit floats, and in others. */
const [HALF_SLACK, SLACK] = [1e-2, 1e-4];
/** So many logits are hardly ever all between 0 and 1. */
const MANY = 10;

const total = (/** @type {number[]} */ values) => values.reduce((sum, value) => sum + value, 0);

/** @type {Record<string, (scores: number[]) => number[]>} */
const PROBABILITIES = {
  "top classes": (scores) => scores,
  "top classes, by softmax": (scores) => {
    const most = scores.reduce((a, b) => Math.max(a, b));
    const powers = scores.map((score) => Math.exp(score - most));
    const sum = total(powers);
    return powers.map((power) => power / sum);
  },
  "top classes, by sigmoid": (scores) => scores.map((score) => 1 / (1 + Math.exp(-score))),
};

/**
 * @param {number[]} probabilities
 * @param {string[]} labels
 * @param {number} rows How many rows of scores the output has.
 * @returns {Node}
 */
function table(probabilities, labels, rows) {
  const best = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]).slice(0, SHOWN);
  const row = (/** @type {number} */ index) => {
    const cells = [labels[index] ?? `class ${index}`, make("meter", { value: probabilities[index] }), `${(100 * probabilities[index]).toFixed(2)}%`];
    return make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
  };
  return make("table", {}, ...(rows > 1 ? [make("caption", {}, `The first of ${rows} rows`)] : []), ...best.map(row));
}

/**
 * @param {string} name
 * @param {Tensor} tensor
 * @param {Page} page
 * @returns {View[]}
 */
export function classViews(name, tensor, { labels, isMultiLabel, sigmoids }) {
  const axis = tensor.shape.findLastIndex((length) => length !== 1);
  const classes = tensor.shape[axis];
  // Past a batch axis, rows are those of tokens or of places, and no one of them is the answer.
  const isOneRow = tensor.shape.slice(1, axis).every((length) => length === 1);
  if (!isFloat(tensor.dtype) || axis < 0 || !tensor.data.length || !isOneRow) return [];
  const scores = valuesOf(tensor, classes);
  if (!scores.every((score) => score < Infinity) || !scores.some(Number.isFinite)) return [];

  const isLabelled = labels.length === classes;
  const isBounded = scores.every((score) => score >= 0 && score <= 1);
  const isDistribution = isBounded && Math.abs(total(scores) - 1) < (tensor.dtype.endsWith("f16") ? HALF_SLACK : SLACK);
  const isClassifier = isLabelled || isDistribution || /logit|prob|score|class/i.test(name) || classes === 1000;
  const [asGiven, softmax, sigmoid] = Object.keys(PROBABILITIES);
  const seemProbabilities = (isMultiLabel || classes >= MANY || /prob/i.test(name)) && !/logit/i.test(name);
  const areProbabilities = isDistribution || (isBounded && (sigmoids.includes(name) || seemProbabilities));
  const likeliest = areProbabilities ? asGiven : isMultiLabel ? sigmoid : softmax;
  return [...(isBounded ? [asGiven] : []), softmax, sigmoid].map((way) => ({
    name: way,
    isSuggested: isClassifier && way === likeliest,
    draw: () => table(PROBABILITIES[way](scores), isLabelled ? labels : [], tensor.data.length / classes),
  }));
}
