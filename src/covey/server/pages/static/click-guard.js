// Refuses a click on a button that has just moved. The page changes by itself, and a button can
// then arrive where a click is about to land.

// Longer than it takes to notice a change and hold back a click.
const SETTLE_MS = 700;
const BUTTONS = "[data-live] form[data-api] button:not([type=button])";
const CONTROLS = "a, button, summary, input, select, textarea";

const timers = new WeakMap();
let pointer = null;
// A button that took another control's place under the pointer. Waiting does not make it safe.
let replacement = null;
// A button that resumed a run, and its place. The run's next question is expected there, however
// many updates it takes to arrive.
let pressed = null;

// Runs `change`, and notes each button that it adds or moves.
export function trackMovedButtons(change) {
  const [before, aimedAt] = [places(), underPointer()];
  // The user has just pressed this one, and expects it to be replaced.
  const isExpected = aimedAt?.closest("[aria-busy]") || isOverPressed();
  change();
  for (const [button, place] of places()) {
    if (before.get(button) !== place) disableBriefly(button);
  }
  const found = underPointer();
  if (aimedAt && found !== aimedAt && !isExpected) replacement = found;
  if (found?.matches(BUTTONS) && found !== pressed?.button) pressed = null;
}

// Takes the button that was pressed, or null once its request has failed.
export function expectReplacement(button) {
  pressed = button && { button, box: button.getBoundingClientRect() };
}

function isOverPressed() {
  if (!pressed || !pointer) return false;
  const { left, right, top, bottom } = pressed.box;
  return left <= pointer.x && pointer.x <= right && top <= pointer.y && pointer.y <= bottom;
}

// Whether a click on this button may have been meant for something else. The next one is not.
export function hasJustMoved(button) {
  const isReplacement = button === replacement;
  replacement = null;
  return isReplacement || button.hasAttribute("aria-disabled");
}

function places() {
  const place = ({ x, y }) => `${Math.round(x)} ${Math.round(y)}`;
  const buttons = [...document.querySelectorAll(BUTTONS)];
  return new Map(buttons.map((button) => [button, place(button.getBoundingClientRect())]));
}

function underPointer() {
  return pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(CONTROLS);
}

function disableBriefly(button) {
  button.setAttribute("aria-disabled", "true");
  clearTimeout(timers.get(button));
  const settle = () => button.removeAttribute("aria-disabled");
  timers.set(button, setTimeout(settle, SETTLE_MS));
}

document.addEventListener("pointermove", ({ clientX: x, clientY: y, pointerType, target }) => {
  pointer = pointerType === "touch" ? null : { x, y };
  if (!replacement?.contains(target)) replacement = null;
  if (!isOverPressed()) pressed = null;
});
