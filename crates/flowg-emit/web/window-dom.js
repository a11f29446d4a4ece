// Elements and numbers for a window. A program's texts only ever become text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @type {(selector: string) => HTMLElement} */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @type {(canvas: HTMLCanvasElement) => CanvasRenderingContext2D} */
export const contextOf = (canvas) => /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));

/**
 * Leaves a text that is the same alone, so that a selection in it lasts.
 * @type {(element: Element, text: string) => void}
 */
export const setText = (element, text) => void (element.textContent !== text && (element.textContent = text));

/** @type {(value: number, digits?: number) => string} */
export function rounded(value, digits = 4) {
  const near = Number(value.toPrecision(digits));
  return near !== 0 && (Math.abs(near) < 1e-4 || Math.abs(near) >= 1e9) ? near.toExponential() : String(near);
}
