// Lays out a Lux program's widgets and keeps them up to date. All that it knows of the program comes by a link.

import { watchChain } from "./window-chain.js";
import { find, make } from "./window-dom.js";
import { INPUTS } from "./window-inputs.js";
import { OVERLAYS } from "./window-pointer.js";
import { VIEWS } from "./window-views.js";

/** @import { Link, Port, View } from "./window-types.js" */

/** @type {(link: Link, slot: number) => Port} */
function portOf(link, slot) {
  const first = new Int32Array(Uint8Array.from(link.values[slot] ?? []).buffer);
  return { slot: link.layout.slots[slot], first, write: (words) => link.write(slot, words) };
}

/** @type {(tabs: HTMLElement, label: string, panel: HTMLElement) => void} */
function addTab(tabs, label, panel) {
  const list = tabs.firstElementChild ?? tabs.appendChild(make("div", { role: "tablist" }));
  const button = list.appendChild(make("button", { role: "tab" }, label));
  const select = (/** @type {Element} */ chosen) =>
    [...list.children].forEach((own, at) => {
      own.ariaSelected = `${own === chosen}`;
      tabs.children[at + 1].toggleAttribute("hidden", own !== chosen);
    });
  button.onclick = () => select(button);
  tabs.append(Object.assign(panel, { role: "tabpanel", className: "column" }));
  select(list.children[0]);
}

/**
 * Makes the elements, and gives the views by their widgets' numbers.
 * @type {(link: Link) => Map<number, View>}
 */
function layOut(link) {
  const { widgets } = link.layout;
  /** @type {Map<number, View>} */
  const views = new Map();
  /** @type {HTMLElement[]} */
  const elements = [];
  for (const [at, widget] of widgets.entries()) {
    const { kind, label, parent, slot } = widget;
    if (kind in OVERLAYS) continue;
    const view = VIEWS[kind]?.(widget);
    const input = slot !== null && INPUTS[kind](widget, portOf(link, slot));
    const element = view ? make("figure", {}, make("figcaption", { className: "label" }, label), view.element) : input || make("div");
    if (view) views.set(at, view);
    element.className = view || input ? `widget ${kind}` : kind;
    element.dataset.label = label;
    elements[at] = element;
    const owner = parent === null ? find("main") : elements[parent];
    if (kind === "tab") addTab(owner, label, element);
    else owner.append(element);
  }
  for (const widget of widgets.filter(({ kind }) => kind in OVERLAYS)) {
    const under = widgets.findIndex(({ kind, label }) => ["image", "heat_map"].includes(kind) && label === widget.label);
    const canvas = /** @type {HTMLCanvasElement} */ (elements[under].querySelector("canvas"));
    OVERLAYS[widget.kind](widget, portOf(link, widget.slot ?? 0), canvas);
  }
  return views;
}

/**
 * Asks for a frame only when it has drawn the last, so those that it is too slow for are never sent.
 * @type {(link: Link, views: Map<number, View>) => Promise<never>}
 */
async function showFrames(link, views) {
  for (let run = 0; ; ) {
    const [frame] = await Promise.all([link.frame(run), new Promise(requestAnimationFrame)]);
    views.forEach((view, at) => view.show(frame.contents[at]));
    find("main").dataset.run = `${(run = frame.run)}`;
  }
}

/** @type {(error: Error) => void} */
export function fail(error) {
  // In place of the notice, which the panel would overwrite.
  find("#notice").hidden = true;
  if (!document.querySelector("#ended")) find("main").before(make("p", { id: "ended", className: "fault", role: "alert" }, error.message));
  document.querySelectorAll("input, select, button:not([role=tab])").forEach((input) => input.toggleAttribute("disabled", true));
}

/** @type {(connect: () => Promise<Link>) => Promise<void>} */
export async function openWindow(connect) {
  try {
    const link = await connect();
    document.title = find("h1").textContent = link.layout.title ?? link.name;
    await Promise.all([showFrames(link, layOut(link)), watchChain(link)]);
  } catch (error) {
    fail(/** @type {Error} */ (error));
  }
}
