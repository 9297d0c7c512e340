// Remembers a form's first try until the server has confirmed it. Sending the form again after a
// lost reply, or after a proxy's error, then repeats that request and starts nothing more.

// These two are in `sessionStorage`, so they also survive a reload.
const idKey = ({ dataset }) => `covey-id ${dataset.api} ${dataset.newId}`;
const steerKey = (form) => `${idKey(form)} steer`;
const lastEvents = new WeakMap();

// The id of the run or the message that the form creates.
export function idOf(form) {
  const bytes = [...crypto.getRandomValues(new Uint8Array(6))];
  const newId = bytes.map((n) => n.toString(16).padStart(2, "0")).join("");
  return (sessionStorage[idKey(form)] ??= newId);
}

export function forgetTry(form) {
  sessionStorage.removeItem(idKey(form));
  sessionStorage.removeItem(steerKey(form));
}

// The run's last event at the first try of a resume, even if the page has been updated since.
export function lastEventOf(form, current) {
  if (!lastEvents.has(form)) lastEvents.set(form, current);
  return lastEvents.get(form);
}

export const forgetLastEvent = (form) => lastEvents.delete(form);

// The address at which a message steers the running turn, or null if the message begins a turn, as
// any message with files or a model does. A second try goes where the first try went.
export function steeringAddressOf(form, { prompt: text, files, model }) {
  const needsTurn = Boolean(files || model);
  let firstTry = JSON.parse(sessionStorage[steerKey(form)] ?? "null");
  const isOtherMessage = firstTry?.api && (firstTry.text !== text || needsTurn);
  if (isOtherMessage) {
    sessionStorage.removeItem(idKey(form));
    firstTry = null;
  }
  const running = needsTurn ? null : document.querySelector("[data-steer]")?.dataset.steer;
  const api = firstTry ? firstTry.api : running;
  sessionStorage[steerKey(form)] = JSON.stringify(api ? { api, text } : {});
  return api ?? null;
}

// This try, and any later try of the same message, begins a turn.
export function stopSteering(form) {
  sessionStorage[steerKey(form)] = "{}";
}
