/** Tells the page when its runs have changed, over server-sent events. */

import { apiUrl, get } from "./api.js";
import { h } from "./dom.js";

const RETRY_MS = 1000;
const indicator = document.querySelector("#connection");
const listeners = new Set();
let url = null;
let source = null;
let retry = null;
let seen = null;
let pause = 0;
let announced = -Infinity;
let pending = null;

/** From now on, changes are announced at least this many milliseconds apart. */
export function pace(milliseconds) {
  pause = milliseconds;
}

function announce() {
  clearTimeout(pending);
  announced = performance.now();
  for (const listener of listeners) listener();
}

function connect() {
  source?.close();
  clearTimeout(retry);
  if (document.hidden || !url) return;
  source = new EventSource(url);
  source.onmessage = ({ data }) => {
    const recovered = indicator.dataset.state === "lost";
    Object.assign(indicator, { textContent: "Live" }).dataset.state = "live";
    if (data === seen && !recovered) return;
    seen = data;
    const wait = announced + pause - performance.now();
    clearTimeout(pending);
    if (wait > 0) pending = setTimeout(announce, wait);
    else announce();
  };
  // The browser does not reconnect after an error status, such as a proxy's 502, so retry here.
  source.onerror = () => {
    // EventSource hides the status code. A plain request finds out if the sign-in has expired.
    if (source.readyState === EventSource.CLOSED) get("session").catch(() => {});
    source.close();
    Object.assign(indicator, { textContent: "Reconnecting…" }).dataset.state = "lost";
    retry = setTimeout(connect, RETRY_MS);
  };
}

document.addEventListener("visibilitychange", connect);

/**
 * Follows these runs, or the whole list if none are given.
 * @param {string[]} runs @param {number[]} [revisions] What the page already shows.
 */
export function follow(runs, revisions) {
  url = apiUrl("live", { run: runs });
  seen = JSON.stringify(revisions);
  connect();
}

/** Calls back on every change, until the function that it returns is called. */
export function onChange(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}

/**
 * Wraps `task` so that all calls made while it runs cause just one more run. After each run it
 * waits half as long as the run took, so that a slow view leaves the server time to store data.
 */
export function coalesced(task) {
  let [busy, again] = [false, false];
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        const began = performance.now();
        await task();
        await new Promise((resolve) => setTimeout(resolve, (performance.now() - began) / 2));
      }
    } finally {
      busy = false;
    }
  };
}

/**
 * Runs `task` now, on every change, and whenever the returned function is called. While it fails,
 * an error banner is shown before `element`.
 */
export function watch(task, element = document.querySelector("#content")) {
  let note = null;
  const refresh = coalesced(async () => {
    try {
      await task();
      note?.remove();
    } catch (error) {
      note?.remove();
      note = h(
        "div",
        { class: "banner error row stale", role: "alert" },
        h("strong", {}, "Could not update this view."),
        error.message,
        h("button", { onclick: announce }, "Try again"),
      );
      element.before(note);
    }
    // An outage fails every task of the page, so show only the first banner.
    document.querySelectorAll(".stale").forEach((one, index) => (one.hidden = index > 0));
  });
  onChange(refresh);
  refresh();
  return refresh;
}
