/** The head of every tab of a run, and the run's state for the tab's own module. */

import { may } from "../lib/access.js";
import { apiUrl, get, pageUrl, parse, runPath } from "../lib/api.js";
import "../lib/colours.js";
import { menu, select } from "../lib/controls.js";
import { arrange, fill, h, icon, pill } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { follow, pace, watch } from "../lib/live.js";
import { state } from "../lib/state.js";
import { viewKeys } from "../team/current-view.js";
import { teamActions } from "../team/run-actions.js";
import { editRun } from "./edit.js";
import { lineageFacts } from "./lineage.js";
import { progressFacts } from "./progress.js";

/** The settings that the links between tabs keep. */
const CARRIED = ["worker", "across", "smoothing", "outliers", "superseded", "view", "pin"];

const CROWD = 64;
/** The workers of a crowd report in turns, every few seconds each, so the run changes all the time. */
const CROWD_REFRESH_MS = 2000;

const first = parse(document.querySelector("#run").dataset.overview);
const { id } = first.run;
const { worker } = first;
const listeners = [];
let initialization = { time: null, report: null };

export const run = {
  id,
  worker,
  /** The API's overview of the run. It is fetched again whenever the run changes. */
  state: first,
  get: (path, params) =>
    get(runPath(id, path), { worker, ...params }).catch((error) => {
      if (error.message === `there is no run ${id}`) error.message = "The run has been deleted.";
      throw error;
    }),
  url: (path, params) => apiUrl(runPath(id, path), { worker, ...params }),
  link: (tab, params) =>
    pageUrl(runPath(id, tab === "overview" ? "" : tab), {
      ...Object.fromEntries([...CARRIED, ...viewKeys(tab)].map((key) => [key, state.all(key)])),
      ...params,
    }),
  watch,
  refresh: () => refresh(),

  /** Calls `listener` now, and whenever `state` has been fetched again. */
  onState(listener) {
    listeners.push(listener);
    listener(run.state);
  },

  /** The worker's initialization report, or null. It is fetched once per attempt. */
  async initialization() {
    const time = run.state.initialized;
    if (time !== initialization.time) {
      initialization = { time, report: run.get("initialization", { provenance: false }) };
    }
    try {
      return await initialization.report;
    } catch (error) {
      initialization = { time: null, report: null };
      throw error;
    }
  },
};

/** Whether the run has too many workers to show a line or a row for each. */
export const isCrowd = () => run.state.workers.length > CROWD;

let listed = null;
const workerPicker = select("Worker", "worker", [], first.run.first_worker);
const acrossPicker = select("Charts show", "across", [
  ["", "This worker"],
  ["all", "All workers"],
  ["mean", "Mean and range"],
]);
const tabs = document.querySelectorAll(".tabs a");

function linkTabs() {
  for (const tab of tabs) tab.href = run.link(tab.dataset.tab);
}

/** Tabs that have nothing go to the end. They still open, and say how to get something. */
function orderTabs(empty) {
  const isEmpty = (tab) => empty.includes(tab.dataset.tab);
  for (const tab of tabs) {
    tab.classList.toggle("empty", isEmpty(tab));
    tab.title = isEmpty(tab) ? "Nothing in this run so far" : "";
  }
  arrange(
    document.querySelector(".tabs"),
    [...tabs].sort((a, b) => isEmpty(a) - isEmpty(b)),
  );
}

function exports() {
  const item = (text, format, params) =>
    h(
      "a",
      { class: "button quiet", href: run.url("export", { format, ...params }), download: true },
      text,
    );
  return menu(
    h("button", {}, icon("download"), "Export"),
    item("HTML report", "html"),
    item("Metrics as CSV", "csv"),
    item("Archive of everything", "archive", { worker: null }),
  );
}

function showHead({ run: about, workers, lineage, empty_tabs: empty }) {
  orderTabs(empty);
  // The overview has a place of its own for the progress.
  const onOverview = Boolean(document.querySelector("#progress"));
  const stopped = about.updated - about.started - about.duration;
  fill(document.querySelector("#run-name"), about.name);
  fill(
    document.querySelector("#run-state"),
    pill(about.status),
    h("a", { href: run.link("overview"), class: "bare" }, pill(about.health)),
  );
  const filter = (key, value, name) =>
    h("a", { href: pageUrl("", { [key]: value }), class: name }, value);
  fill(
    document.querySelector("#run-facts"),
    h("span", {}, "Project ", filter("project", about.project)),
    about.group && h("span", {}, "Group ", filter("group", about.group)),
    about.owner && h("span", {}, "Owner ", filter("owner", about.owner)),
    h("span", {}, `Started ${format.dateTime(about.started)}`),
    h(
      "span",
      {},
      `${about.status === "running" ? "Running" : "Ran"} for ${format.duration(about.duration)}`,
      stopped >= 1 && `, and was down for ${format.duration(stopped)}`,
    ),
    about.last_step != null && h("span", {}, `Step ${format.integer(about.last_step)}`),
    !onOverview && progressFacts(about),
    lineageFacts(lineage),
    about.archived && h("span", {}, "Archived"),
    about.tags.map((tag) => filter("tag", tag, "tag")),
  );
  workerPicker.hidden = workers.every((other) => other.worker === worker);
  acrossPicker.hidden = workers.length < 2;
  if (workers.length > 1) document.querySelector("[data-tab=workers]").hidden = false;
  const options = workers.map((one) => [one.worker, `${one.worker} · ${one.status}`]);
  // Filling the list again would make it jump while someone scrolls through it.
  if (String(options) !== listed) workerPicker.setOptions(options);
  listed = String(options);
  pace(isCrowd() ? CROWD_REFRESH_MS : 0);
}

let fetched = false;
const refresh = watch(async () => {
  // The page came with the first state.
  if (!fetched) return (fetched = true);
  run.state = await run.get("overview");
  for (const listener of listeners) listener(run.state);
});

async function edit() {
  if ((await editRun(run.state.run)) === "deleted") location.assign(pageUrl(""));
  else refresh();
}

document
  .querySelector("#run-actions")
  .append(
    workerPicker,
    acrossPicker,
    ...teamActions(run),
    h("a", { class: "button", href: pageUrl("compare", { run: id }) }, "Compare"),
    exports(),
    h("button", { onclick: edit, hidden: !may("write") }, icon("edit"), "Edit"),
  );
state.on(["worker"], () => {
  const url = new URL(location.href);
  url.searchParams.set("worker", state.get("worker", first.run.first_worker));
  location.replace(url);
});
state.on(null, linkTabs);
linkTabs();
run.onState(showHead);
document
  .querySelector(".tabs [aria-current]")
  .scrollIntoView({ block: "nearest", inline: "center" });
follow([id], [first.run.revision]);
