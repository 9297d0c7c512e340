// Keeps the page up to date. A browser allows six connections to a host, so a tab has one stream,
// and none while it is hidden.

import { trackMovedButtons } from "./click-guard.js";
import { morph } from "./morph.js";
import { followEnd } from "./scrolling.js";
import { request } from "./session.js";
import * as streamed from "./streamed-text.js";

const MIN_PAUSE_MS = 300;
const RETRY_MS = 1500;
// Time passes without events: bars grow, and "just now" gets old.
const BUSY_TICK_MS = 2000;
const IDLE_TICK_MS = 15000;
const LOST = "The server cannot be reached. This page will carry on when it is back.";
const REFUSALS = {
  401: "This session has ended. Reload the page to sign in.",
  404: "What this page shows no longer exists.",
};

let stream = null;
let timer = null;
let dueAt = Infinity;
let pausedUntil = 0;
let latest = Promise.resolve();
let queued = null;

// Resolves once the page shows all that was true when it was called.
export function refresh() {
  queued ??= latest = latest.then(() => {
    queued = null;
    return update();
  });
  return queued;
}

async function update() {
  clearTimeout(timer);
  dueAt = Infinity;
  const began = performance.now();
  const removeEnded = streamed.prepareRemoval();
  let problem = LOST;
  try {
    // The server lists only open approvals, unless it is asked what became of others.
    const watched = [...document.querySelectorAll("[data-watch]")].map((card) => card.dataset.key);
    const response = await request(document.body.dataset.refresh ?? location.href, {
      headers: { Accept: "text/html", "Covey-Watched": watched.join(" ") },
      signal: AbortSignal.timeout(60000),
    });
    if (response.ok) {
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      changePage(() => {
        show(fresh);
        removeEnded();
      });
    }
    problem = response.ok ? "" : (REFUSALS[response.status] ?? LOST);
  } catch (error) {
    if (!isNetworkError(error)) reportError(error);
  }
  // A page that is slow to make is asked for less often.
  const now = performance.now();
  pausedUntil = now + Math.min(Math.max(MIN_PAUSE_MS, 2 * (now - began)), IDLE_TICK_MS);
  const connection = document.getElementById("connection");
  if (connection.textContent !== problem) connection.textContent = problem;
  if (problem) {
    disconnect();
    refreshIn(problem === LOST ? RETRY_MS : IDLE_TICK_MS);
  } else {
    listen();
  }
}

// Scrolling moves buttons too, so the click guard has to see the scrolling.
function changePage(change) {
  trackMovedButtons(() => followEnd(change));
}

// A page that shows a default, such as the first blackboard, names that choice in its address.
// Otherwise an update could put another choice under the user's pointer.
function pinAddress() {
  const address = document.querySelector("[data-address]")?.dataset.address;
  if (address) history.replaceState(null, "", address);
}

function show(fresh) {
  for (const part of fresh.querySelectorAll("[data-live]")) {
    const old = document.getElementById(part.id);
    if (old) morph(old, part);
  }
  if (!document.body.dataset.refresh) document.title = fresh.title;
  pinAddress();
}

function refreshIn(ms) {
  const at = Math.max(performance.now() + ms, pausedUntil);
  if (at < dueAt && !document.hidden) {
    clearTimeout(timer);
    dueAt = at;
    timer = setTimeout(refresh, at - performance.now());
  }
}

function listen() {
  if (document.hidden) return;
  refreshIn(document.querySelector("[data-busy]") ? BUSY_TICK_MS : IDLE_TICK_MS);
  const wanted = new URL(document.getElementById("notices").dataset.stream, location);
  if (stream?.path === wanted.pathname) return;
  disconnect();
  changePage(streamed.drop);
  const own = (stream = { path: wanted.pathname, controller: new AbortController() });
  readEvents(wanted, own.controller.signal)
    .catch((error) => isNetworkError(error) || reportError(error))
    .then(() => {
      // Only the page can say whether the run has ended, the server has gone, or the session has.
      if (stream !== own) return;
      disconnect();
      refreshIn(RETRY_MS);
    });
}

// EventSource cannot send the session's key, which is a header.
async function readEvents(address, signal) {
  const response = await request(address, { signal });
  if (response.status !== 200) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    changePage(() => {
      for (const line of lines) {
        if (line.startsWith("data: ")) handleEvent(JSON.parse(line.slice(6)));
      }
    });
  }
}

function handleEvent(event) {
  if (event.type) streamed.handleEvent(event);
  if (!event.type?.startsWith("Text")) refreshIn(0);
}

function isNetworkError(error) {
  return error instanceof TypeError || error instanceof DOMException;
}

function disconnect() {
  stream?.controller.abort();
  stream = null;
}

document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : refresh()));
pinAddress();
listen();
