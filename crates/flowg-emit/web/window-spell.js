// Values as text, for a window that has no flowg behind it. `flowg-lux/src/host/format.rs` is the model.

/** @import { Tensor } from "./model.js" */
/** @import { Datum } from "./window-types.js" */

const SHOWN_WHOLE = 200;
const SHOWN_AT_EACH_END = 3;

const lacking = () => new Error("Only `flowg run --ui` can show dates, nulls, complex numbers and floats of 16 bits.");

/**
 * With so many decimals; a tie goes to the even digit.
 * @type {(value: number, decimals: number) => string}
 */
function fixed(value, decimals) {
  const sign = value < 0 || Object.is(value, -0) ? "-" : "";
  if (Math.abs(value) >= 1e21) return `${BigInt(value)}${decimals ? "." : ""}${"0".repeat(decimals)}`;
  const exact = Math.abs(value).toFixed(100);
  const cut = exact.indexOf(".") + 1 + decimals;
  const [down, isTie] = [exact.slice(0, cut).replace(/\.$/, ""), /^50*$/.test(exact.slice(cut))];
  return sign + (isTie && /[02468]$/.test(down) ? down : Math.abs(value).toFixed(Math.min(decimals, 100)));
}

/**
 * The shortest spelling that reads back the same, or one with so many decimals.
 * @type {(value: number, isSingle: boolean, decimals: number | null) => string}
 */
function spellFloat(value, isSingle, decimals) {
  if (!Number.isFinite(value)) return `${value}`.replace("Infinity", "inf");
  if (decimals !== null) return fixed(value, decimals);
  if (value === 0) return Object.is(value, -0) ? "-0" : "0";
  let [short, digits] = [value, 1];
  while (isSingle && Math.fround((short = Number(value.toPrecision(digits)))) !== value) digits++;
  return Math.abs(value) < 1e-5 || Math.abs(value) >= 1e16 ? short.toExponential().replace("+", "") : `${short}`;
}

/** @type {(tensor: Tensor, at: number, labels: string | { Texts?: string[] }, decimals: number | null) => string} */
export function element({ dtype, data }, at, labels, decimals) {
  if (typeof labels === "object" && labels.Texts) return labels.Texts[Number(data[at])] ?? "null";
  if (labels !== "None" || dtype.endsWith("f16")) throw lacking();
  if (dtype === "bool") return `${Boolean(data[at])}`;
  return dtype[0] === "f" ? spellFloat(Number(data[at]), dtype === "f32", decimals) : `${data[at]}`;
}

/** @type {(tensor: Tensor, axis: number, first: number, one: (at: number) => string) => string} */
function part(tensor, axis, first, one) {
  const [length, ...inner] = tensor.shape.slice(axis);
  if (length === undefined) return one(first);
  const row = (/** @type {number} */ at) => part(tensor, axis + 1, first + at * inner.reduce((count, own) => count * own, 1), one);
  const rows = (/** @type {number} */ from, /** @type {number} */ count) => Array.from({ length: count }, (_, at) => row(from + at));
  const isCut = (tensor.data.length > SHOWN_WHOLE || !tensor.data.length) && length > 2 * SHOWN_AT_EACH_END;
  const all = isCut ? [...rows(0, SHOWN_AT_EACH_END), "...", ...rows(length - SHOWN_AT_EACH_END, SHOWN_AT_EACH_END)] : rows(0, length);
  return `[${all.join(inner.length ? `,\n${" ".repeat(axis + 1)}` : ", ")}]`;
}

/** @type {(datum: Datum, output: (number: number) => Tensor, decimals?: number | null) => string} */
export function spell(datum, output, decimals = null) {
  const joined = (/** @type {Datum[]} */ members) => members.map((member) => spell(member, output, decimals)).join(", ");
  if (datum.Text !== undefined) return datum.Text;
  if (datum.Number !== undefined) return spellFloat(datum.Number, false, decimals);
  if (datum.Message) return datum.Message.map(([piece, own]) => spell(piece, output, own ?? decimals)).join("");
  if (datum.List) return `[${joined(datum.List)}]`;
  if (datum.Tuple) return `(${joined(datum.Tuple)}${datum.Tuple.length === 1 ? "," : ""})`;
  if (datum.Record) return `{${datum.Record.map(([name, field]) => `${name}: ${spell(field, output, decimals)}`).join(", ")}}`;
  if (!datum.Array) throw lacking();
  const [tensor, labels] = [output(datum.Array[0]), datum.Array[1]];
  return part(tensor, 0, 0, (at) => element(tensor, at, labels, decimals));
}
