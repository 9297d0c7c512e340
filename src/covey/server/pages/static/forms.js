// Sends each `data-api` form to the JSON API, and shows a refusal in its place.

import { expectReplacement, hasJustMoved } from "./click-guard.js";
import { refresh } from "./live.js";
import { scrollToEnd } from "./scrolling.js";
import { forgetKey, request } from "./session.js";

// Where the browser can, numbers go as they were typed: a long id does not fit in a double.
const exactly = (_, value, context) =>
  typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;

const READERS = {
  text: (control) => control.value,
  number: ({ value }) => (JSON_NUMBER.test(value) ? JSON.parse(value, exactly) : Number(value)),
  files: (control) => Promise.all([...control.files].map(attachment)),
  json: readJson,
};

// The server takes null for "not given". So `data-must-be` is "object", or "value" for all but null.
export function readJson(control) {
  const name = control.dataset.name ?? JSON.parse(control.dataset.path).join(".");
  const { mustBe } = control.dataset;
  if (!control.value.trim()) throw new Error(`${name} is empty.`);
  let value;
  try {
    value = JSON.parse(control.value, exactly);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
  if (mustBe && value === null) throw new Error(`${name} cannot be null.`);
  if (mustBe === "object" && !control.value.trim().startsWith("{")) {
    throw new Error(`${name} should be a JSON object, with all the arguments.`);
  }
  return value;
}

export const isEdited = (control) => control.value !== control.defaultValue;
export const problemOf = (form) => (form.closest(".approval") ?? form).querySelector(".problem");

function attachment(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, base64: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}

// The button may name a field to leave out, one that it `needs`, and one that it `contradicts`.
// It `sends` fields of its own, as JSON.
export async function bodyOf(form, { without, needs, contradicts, sends = "{}" } = {}) {
  const body = JSON.parse(sends);
  for (const control of form.querySelectorAll("[data-path]")) {
    const path = JSON.parse(control.dataset.path);
    const isGiven = "ifEdited" in control.dataset ? isEdited(control) : control.value !== "";
    if (path[0] === without || !(isGiven || path[0] === needs)) continue;
    if (path[0] === contradicts) {
      throw new Error(`${control.dataset.name} does not go with this answer. Clear it first.`);
    }
    const name = path.pop();
    const holder = path.reduce((above, key) => own(above, key, {}), body);
    own(holder, name, await READERS[control.dataset.type](control));
  }
  return body;
}

// A schema may name a field "constructor", which every object inherits.
function own(holder, key, value) {
  if (!Object.hasOwn(holder, key)) Object.defineProperty(holder, key, { value, enumerable: true });
  return holder[key];
}

// A form that starts a run keeps the run's id until the server has confirmed it, also over a reload.
// Sending again after a lost reply, or after a proxy's error, then starts nothing more.
const idKey = ({ dataset }) => `covey-id ${dataset.api} ${dataset.newId}`;

function idOf(form) {
  const bytes = [...crypto.getRandomValues(new Uint8Array(6))];
  const made = bytes.map((n) => n.toString(16).padStart(2, "0")).join("");
  return (sessionStorage[idKey(form)] ??= made);
}

// A message without files or a model steers the turn that is under way. Its second try goes where
// the first went, although the page has moved on. Resolves to null if the message begins a turn.
const steerKey = (form) => `${idKey(form)} steer`;

async function steer(form, { prompt: text, files, model }) {
  const needsTurn = Boolean(files || model);
  const storageKey = steerKey(form);
  let tried = JSON.parse(sessionStorage[storageKey] ?? "null");
  if (tried?.api && (tried.text !== text || needsTurn)) {
    sessionStorage.removeItem(idKey(form));
    tried = null;
  }
  const running = document.querySelector("[data-steer]")?.dataset.steer;
  const { api } = tried ?? { api: !needsTurn && running };
  sessionStorage[storageKey] = JSON.stringify(api ? { api, text } : {});
  if (!api) return null;
  const response = await submit(api, { text, id: idOf(form) });
  if (response.status !== 409) return response;
  sessionStorage[storageKey] = "{}"; // The turn has ended.
  return null;
}

const submit = (api, body, method = "POST") =>
  request(api, {
    method,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(noAnswer);

function forgetTry(form) {
  sessionStorage.removeItem(idKey(form));
  sessionStorage.removeItem(steerKey(form));
}

// Likewise, a resume names the state of the run at the first press, although the page has moved on.
const lastEvents = new WeakMap();

async function send(form, button) {
  const options = { ...form.dataset, ...button?.dataset };
  const body = await bodyOf(form, options);
  if ("newId" in options) body.id = idOf(form);
  if ("lastEvent" in options) {
    body.last_event = lastEvents.get(form) ?? Number(options.lastEvent);
    lastEvents.set(form, body.last_event);
  }
  const steered = "maySteer" in options ? await steer(form, body) : null;
  const response = steered ?? (await submit(options.api, body, options.method));
  if (response.ok || response.status === 409) lastEvents.delete(form);
  if (response.ok) return "opens" in options ? await response.json().catch(noAnswer) : null;
  if (response.status === 401 && "signsOut" in options) return null;
  const { error } = await response.json().catch(() => ({}));
  if (error?.kind === "conflict" && body.id && "newId" in options) {
    forgetTry(form);
    throw new Error(
      `An earlier try did arrive, and started run ${body.id}. Send this again to start another run.`,
    );
  }
  if (response.status === 409) await refresh();
  throw new Error(error?.message ?? `The server answered ${response.status}.`);
}

function noAnswer() {
  throw new Error("The server did not answer. Try again.");
}

// Returns a function that clears what the form holds now, and keeps whatever is entered meanwhile.
function prepareClear(form) {
  const controls = [...form.querySelectorAll("[data-path]:not([type=hidden])")];
  const sent = new Map(controls.map((control) => [control, control.value]));
  return () => {
    for (const [control, value] of sent) {
      if (control.value === value) control.value = "";
      else if (control.matches("textarea") && control.value.startsWith(value)) {
        control.setRangeText("", 0, value.length, "preserve");
      }
    }
  };
}

async function showLatestTurns() {
  const address = new URL(location);
  address.searchParams.delete("skip");
  history.replaceState(null, "", address);
  scrollToEnd();
  await refresh();
  scrollToEnd();
}

async function finish(form, answer, clearSent) {
  const { opens, reloads, signsOut, byButton, maySteer } = form.dataset;
  forgetTry(form);
  if (signsOut !== undefined) {
    forgetKey();
  } else if (reloads !== undefined) {
    location.reload();
  } else if (opens) {
    location.assign(`${opens}/${encodeURIComponent(answer.run)}`);
    // The form stays busy while the next page loads, or a press meanwhile would start another run.
    await new Promise((resolve) => addEventListener("pageshow", resolve, { once: true }));
  } else {
    // An answer stays as it was sent until the verdict takes its place.
    if (byButton === undefined) clearSent();
    form.closest(".menu")?.removeAttribute("open");
    await (maySteer === undefined ? refresh() : showLatestTurns());
  }
}

const refusal = document.getElementById("refusal");
document.addEventListener("pointerdown", () => (refusal.textContent = ""));

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.hasAttribute("aria-busy")) return;
  const problem = problemOf(form);
  problem.textContent = "";
  form.setAttribute("aria-busy", "true");
  if ("lastEvent" in form.dataset) expectReplacement(event.submitter);
  try {
    const clearSent = prepareClear(form);
    await finish(form, await send(form, event.submitter), clearSent);
  } catch (error) {
    expectReplacement(null);
    // The form may have left the page, as when somebody else has resumed its run.
    (problem.isConnected ? problem : refusal).textContent = error.message;
  } finally {
    form.removeAttribute("aria-busy");
  }
});

// A click counts only on the button that it was aimed at. The keyboard, whose `detail` is 0, follows
// the focus, and so cannot miss.
document.addEventListener("click", (event) => {
  const button = event.target.closest("form[data-api] button:not([type=button])");
  if (button && event.detail > 1) {
    event.preventDefault();
  } else if (button && event.detail && hasJustMoved(button)) {
    event.preventDefault();
    problemOf(button.form).textContent =
      "Nothing was sent, because this button had just moved under the pointer. Check, and click again.";
  }
});

document.addEventListener("keydown", (event) => {
  const { form } = event.target;
  if (event.key !== "Enter" || !form?.dataset.api) return;
  if ("byButton" in form.dataset) {
    // Enter after a reason to reject would press the first button, which approves.
    if (event.target.matches("input")) event.preventDefault();
  } else if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    form.requestSubmit();
  }
});
