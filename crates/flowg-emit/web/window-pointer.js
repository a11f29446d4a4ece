// The pointer and the keys over an image.

/** @import { Port, Widget } from "./window-types.js" */

/** What browsers scroll for one notch of a wheel: in pixels, lines and pages. */
const NOTCH = [100, 3, 1];
/** The wheel is reported once for each frame, or after so many milliseconds, so that a slow program does not fall behind. */
const WHEEL_PATIENCE = 500;

/** @type {(value: number) => number} */
const bits = (value) => new Int32Array(Float32Array.of(value).buffer)[0];

/** @type {Record<string, (widget: Widget, port: Port, canvas: HTMLCanvasElement) => void>} */
export const OVERLAYS = {
  pointer(_, port, canvas) {
    let [x, y, isOver, isDown, notches, timer] = [0, 0, 0, 0, 0, 0];
    const send = (clicked = 0, wheel = 0) => port.write(Int32Array.of(clicked, bits(wheel), bits(x), bits(y), isOver, isDown));
    const follow = (/** @type {MouseEvent} */ event) => {
      const { left, top, width, height } = canvas.getBoundingClientRect();
      const shares = [(event.clientX - left) / width, (event.clientY - top) / height];
      // Below 1, so that a share of a length is an index.
      [x, y] = shares.map((share) => Math.min(Math.max(share, 0), 1 - 2 ** -20));
      [isOver, isDown] = [Number(shares.every((share) => share >= 0 && share < 1)), event.buttons & 1];
    };
    const turn = () => {
      clearTimeout(timer);
      timer = notches && setTimeout(turn, WHEEL_PATIENCE);
      if (notches) send(0, notches);
      notches = 0;
    };
    canvas.classList.add("steered");
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      follow(event);
      send(Number(event.button === 0));
    };
    canvas.onpointermove = canvas.onpointerup = (event) => (follow(event), send());
    canvas.onpointerleave = canvas.onpointercancel = () => ((isOver = isDown = 0), send());
    canvas.onwheel = (event) => {
      event.preventDefault();
      follow(event);
      notches -= event.deltaY / NOTCH[event.deltaMode];
      if (!timer) turn();
    };
    canvas.addEventListener("frame", turn);
  },

  keys({ options }, port, canvas) {
    /**
     * The flag of each key that is down, by its place on the keyboard: Shift may change its name meanwhile.
     * @type {Map<string, number>}
     */
    const held = new Map();
    const send = (pressed = 0) => port.write(Int32Array.of(pressed, [...held.values()].reduce((all, flag) => all | flag, 0)));
    canvas.tabIndex = 0;
    canvas.onkeydown = (event) => {
      const at = options.names.indexOf(event.key);
      if (at < 0 || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      held.set(event.code, 1 << at);
      if (!event.repeat) send(1 << at);
    };
    canvas.onkeyup = (event) => void (held.delete(event.code) && send());
    canvas.onblur = () => (held.clear(), send());
  },
};
