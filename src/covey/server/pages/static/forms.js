// Sends each `data-api` form to the JSON API, and shows any error in the form's `.problem`.
// form-body.js lists the attributes of controls. A form has these:
//
//   data-api, data-method  the address, which a button may override, and the method (default: POST)
//   data-new-id            send an `id`, which a retry repeats. The value tells such forms apart.
//   data-last-event        send this as `last_event`, which a retry repeats
//   data-may-steer         the form is a conversation's message box, and may steer a running turn
//   data-by-button         the button is the answer: Enter sends nothing, and the text is not cleared
//
// After a success, the form is cleared and the page is updated, unless the form has one of these:
//
//   data-opens             go to this address, followed by the id of the new run
//   data-reloads           reload the page
//   data-signs-out         forget the session's key, and reload the page

import { expectReplacement, hasJustMoved } from "./click-guard.js";
import { bodyOf } from "./form-body.js";
import { refresh } from "./live.js";
import * as retries from "./retries.js";
import { scrollToEnd } from "./scrolling.js";
import { forgetKey, request } from "./session.js";

export const problemOf = (form) => (form.closest(".approval") ?? form).querySelector(".problem");

function sendJson(api, body, method = "POST") {
  const headers = { "Content-Type": "application/json" };
  return request(api, { method, headers, body: JSON.stringify(body) }).catch(noAnswer);
}

// Resolves to the response, or to null if the message has to begin a turn instead.
async function steer(form, body) {
  const api = retries.steeringAddressOf(form, body);
  if (!api) return null;
  const response = await sendJson(api, { text: body.prompt, id: retries.idOf(form) });
  if (response.status !== 409) return response;
  retries.stopSteering(form); // The turn has ended.
  return null;
}

// Resolves to the new run if the form opens it, and otherwise to null. Throws the error to show.
async function send(form, button) {
  const options = { ...form.dataset, ...button?.dataset };
  const body = await bodyOf(form, options);
  if ("newId" in options) body.id = retries.idOf(form);
  if ("lastEvent" in options) body.last_event = retries.lastEventOf(form, Number(options.lastEvent));
  const steered = "maySteer" in options ? await steer(form, body) : null;
  const response = steered ?? (await sendJson(options.api, body, options.method));
  if (response.ok || response.status === 409) retries.forgetLastEvent(form);
  if (response.ok) return "opens" in options ? await response.json().catch(noAnswer) : null;
  if (response.status === 401 && "signsOut" in options) return null;
  const { error } = await response.json().catch(() => ({}));
  if (error?.kind === "conflict" && body.id && "newId" in options) {
    retries.forgetTry(form);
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

async function finish(form, newRun, clearSent) {
  const { opens, reloads, signsOut, byButton, maySteer } = form.dataset;
  retries.forgetTry(form);
  if (signsOut !== undefined) {
    forgetKey();
  } else if (reloads !== undefined) {
    location.reload();
  } else if (opens) {
    location.assign(`${opens}/${encodeURIComponent(newRun.run)}`);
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
