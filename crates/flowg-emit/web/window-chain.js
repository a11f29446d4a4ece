// The panel of the chain: each stage's header and joules, and the buttons that pause, step and wake.

import { find, make, rounded, setText } from "./window-dom.js";

/** @import { Chain, Link } from "./window-types.js" */

const POLL_MILLISECONDS = 200;
const COLUMNS = ["stage", "awake", "runs", "norm", "max_abs", "ticks", "fill", "status", "energy a run"];
const STATUSES = ["sound", "stopped", "asking", "full", "anomaly"];

/** @type {(joules: number | undefined) => string} */
function energy(joules) {
  if (!joules) return "";
  const thousands = Math.min(Math.max(Math.ceil(-Math.log10(joules) / 3), 0), 4);
  return `${rounded(joules * 1000 ** thousands, 3)} ${["J", "mJ", "µJ", "nJ", "pJ"][thousands]}`;
}

/** @type {(stage: Chain["stages"][number]) => string[]} */
function cellsOf({ header, joules }) {
  if (!header?.runs) return ["", "", "", "", "", "", energy(joules)];
  const sizes = [header.norm, header.maxAbs].map((size) => rounded(Number(size)));
  return [`${header.runs}`, ...sizes, `${header.ticks}`, `${Math.round(100 * header.fill)}%`, STATUSES[header.status], energy(joules)];
}

/** @type {(chain: Chain) => string} */
function summary({ device, runs, seconds, joules, isMeasured }) {
  const priced = joules && `${energy(joules)} (${isMeasured ? "calibrated" : "estimated"})`;
  return [device, `run ${runs}`, `${rounded(1000 * seconds, 3)} ms`, priced].filter(Boolean).join(" · ");
}

/**
 * Keeps the panel up to date, until the link fails.
 * @type {(link: Link) => Promise<never>}
 */
export async function watchChain(link) {
  let [isPaused, changes] = [false, 0];
  const rows = link.layout.stages.map(({ name, slot }) => {
    const awake = make("input", { type: "checkbox", ariaLabel: `wake ${name}`, hidden: slot === null });
    awake.onchange = () => slot !== null && (changes++, link.write(slot, Int32Array.of(1, Number(awake.checked))));
    const cells = COLUMNS.slice(2).map(() => make("td"));
    return { awake, cells, element: make("tr", {}, make("td", {}, name), make("td", {}, awake), ...cells) };
  });
  const head = make("tr", {}, ...COLUMNS.map((name) => make("th", {}, name)));
  find("#chain table").append(head, ...rows.map(({ element }) => element));
  find("#chain").hidden = !rows.length;

  const showPause = (/** @type {boolean} */ now) => setText(find("#pause"), (isPaused = now) ? "Resume" : "Pause");
  find("#pause").onclick = () => (changes++, link.command(isPaused ? "resume" : "pause"), showPause(!isPaused));
  find("#step").onclick = () => (changes++, link.command("step"), showPause(true));
  find("#end").onclick = () => link.command("end");
  for (;;) {
    const before = changes;
    const chain = await link.chain();
    setText(find("#status"), summary(chain));
    setText(find("#notice"), chain.notice ?? "");
    chain.stages.forEach((stage, at) => cellsOf(stage).forEach((text, column) => setText(rows[at].cells[column], text)));
    // An answer from before a click must not undo it.
    if (changes === before) {
      showPause(chain.isPaused);
      chain.stages.forEach(({ isAwake }, at) => (rows[at].awake.checked = Boolean(isAwake)));
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
