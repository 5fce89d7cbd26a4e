/** The Workers tab: all ranks side by side, so that a slow, lost or diverging one stands out. */

import { axis } from "../charts/axes.js";
import { PlotCard } from "../charts/card.js";
import { seriesColour, token } from "../lib/colours.js";
import { fill, h, message, pill, table, tile } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { isCrowd, run } from "../run/shell.js";
import { findingView } from "../run/verdict.js";

const PHASES = ["data", "forward", "backward", "optimizer", "other"];

/** With more workers than this, bars would merge, so the workers are drawn as dots. */
const MOST_BARS = 48;
const OPEN_FINDINGS = 5;
/** Of a crowd, the table has only this many rows until someone asks for all. */
const FIRST_ROWS = 50;

/** The palette index for the "other" phase, as on the Profile tab. */
const GREY = 7;

const part = (id) => document.getElementById(id);
const pageOf = (worker) => run.link("overview", { worker: worker || null, across: null });
let workers = [];
let allRows = false;
let linked = null;

const blamed = () => run.state.diagnosis.findings.filter(({ rank }) => rank != null);
const blameOf = (worker) => blamed().find(({ rank }) => rank === worker);

/** A chart with one position per rank. `parts` are pairs of a label and a getter for a worker. */
function rankCard(title, parts, unit, write) {
  function figure() {
    const known = parts.filter(([, read]) => workers.some((one) => read(one) != null));
    if (!known.length)
      return message("No figures yet", "They appear once the workers have taken some steps.");
    const x = workers.map(({ worker }) => worker);
    const dotted = workers.length > MOST_BARS;
    const drawn = (value) => (Number.isFinite(value) ? value : null);
    const traces = known.map(([name, read], index) => ({
      ...(dotted ? { type: "scatter", mode: "markers", cliponaxis: false } : { type: "bar" }),
      name,
      x,
      y: workers.map((one) => drawn(read(one))),
      hovertext: workers.map((one) => `worker ${one.worker}, ${name}: ${write(read(one))}`),
      hoverinfo: "text",
      marker: {
        color: seriesColour(name === "other" ? GREY : index),
        size: workers.map(({ worker }) => (blameOf(worker) ? 10 : 4)),
        opacity: 1,
        line: { width: 0 },
      },
    }));
    const stacked = x.map((_, at) => traces.reduce((sum, trace) => sum + trace.y[at], 0));
    const totals = dotted ? traces.flatMap((trace) => trace.y) : stacked;
    const range = [Math.min(...totals, 0) * 1.08, Math.max(...totals, 0) * 1.08 || 1];
    const broken = workers.filter((one) => known.some(([, read]) => typeof read(one) === "string"));
    const layout = {
      meta: "worker",
      barmode: "stack",
      showlegend: known.length > 1,
      legend: { y: 1, yanchor: "bottom", traceorder: "normal", itemsizing: "constant" },
      xaxis: { ...axis([-0.6, x.at(-1) + 0.6], { unit: "step", most: 8 }), showgrid: false },
      yaxis: { ...axis(range, { unit }), automargin: true, ticklabelstandoff: 4 },
      annotations: broken.map(({ worker }) => ({
        x: worker,
        y: 0.95,
        yref: "paper",
        text: "✕",
        showarrow: false,
        font: { color: token("bad"), size: 16 },
      })),
    };
    return { traces, layout };
  }
  return new PlotCard({
    title,
    note: "by worker",
    load: async () => null,
    figure,
    rows: () => [
      ["worker", ...parts.map(([name]) => name)],
      ...workers.map((one) => [one.worker, ...parts.map(([, read]) => read(one))]),
    ],
    onClick: (point) => location.assign(pageOf(point.x)),
  });
}

const cards = [
  rankCard(
    "Median step time",
    PHASES.map((phase) => [phase, (one) => one.phases?.[phase]]),
    "seconds",
    format.duration,
  ),
  rankCard("Last loss", [["loss", (one) => one.loss]], "number", format.distinctly()),
  rankCard("Process memory", [["memory", (one) => one.process_memory]], "bytes", format.bytes),
  rankCard(
    "Process CPU",
    [["CPU", (one) => one.process_cpu]],
    "percent",
    (value) => `${format.number(value, 3)}%`,
  ),
];

/**
 * Ranks that train together have the same step time, and the fast ones spend it waiting in
 * backward, or in forward. So a slow rank shows in the phases in which nobody waits. The last
 * test is for ranks that do not wait for each other. Each has the share of a step that is notable.
 */
const DELAYS = [
  [
    "outside the model",
    0.1,
    ({ phases }) => (phases.data ?? 0) + (phases.optimizer ?? 0) + (phases.other ?? 0),
  ],
  ["in forward", 0.1, ({ phases }) => phases.forward ?? 0],
  ["a step", 0.25, (one) => one.step_time],
];

function slowestTile(timed, usualStep) {
  for (const [where, notable, read] of DELAYS) {
    const others = timed.toSorted((a, b) => read(a) - read(b));
    const slowest = others.pop();
    const excess = read(slowest) - read(others[others.length >> 1]);
    if (excess > notable * usualStep) {
      return tile(
        "Slowest worker",
        `worker ${slowest.worker}`,
        `${format.duration(excess)} more ${where}`,
      );
    }
  }
  return tile("Slowest worker", "none stands out", "waiting in backward is left out");
}

function showTiles() {
  const statuses = [...Map.groupBy(workers, ({ status }) => status)];
  const sortedBy = (key) =>
    workers.filter((one) => one[key] != null).sort((a, b) => a[key] - b[key]);
  const [times, steps] = [sortedBy("step_time"), sortedBy("last_step")];
  const median = times[times.length >> 1];
  fill(
    part("tiles"),
    tile(
      "Workers",
      format.integer(workers.length),
      statuses.map(([status, own]) => `${format.integer(own.length)} ${status}`).join(", "),
    ),
    median && tile("Median step time", format.duration(median.step_time), "of the latest steps"),
    times.length > 1 && slowestTile(times, median.step_time),
    steps.length > 0 &&
      tile(
        "Lowest step",
        format.integer(steps[0].last_step),
        steps[0].last_step === steps.at(-1).last_step
          ? "none is behind"
          : `worker ${steps[0].worker}; the highest is ${format.integer(steps.at(-1).last_step)}`,
      ),
  );
}

function rankLink({ worker, status }) {
  const finding = blameOf(worker);
  const title = `Worker ${worker}: ${finding ? format.findingName(finding) : status}`;
  const trouble = finding?.severity ?? (["running", "finished"].includes(status) ? null : status);
  return h("a", { href: pageOf(worker), title }, trouble ? pill(trouble, worker) : worker);
}

const row = (one, writeLoss) => [
  h("a", { href: pageOf(one.worker) }, one.worker),
  [
    pill(one.status),
    blameOf(one.worker) &&
      pill(blameOf(one.worker).severity, format.findingName(blameOf(one.worker))),
  ],
  format.integer(one.last_step),
  writeLoss(one.loss),
  format.duration(one.step_time),
  ...PHASES.map((phase) => format.duration(one.phases?.[phase])),
  format.bytes(one.process_memory),
];

/** Workers in trouble come first, and then those that take longest where nobody waits. */
function byConcern() {
  const troubled = (one) =>
    Boolean(blameOf(one.worker)) ||
    typeof one.loss === "string" ||
    !["running", "finished"].includes(one.status);
  const delay = (one) => (one.step_time ?? 0) - (one.phases.backward ?? 0);
  return workers.toSorted((a, b) => troubled(b) - troubled(a) || delay(b) - delay(a));
}

function showTable() {
  const figures = ["step", "loss", "step time", ...PHASES, "memory"].map((name) => ({
    label: name[0].toUpperCase() + name.slice(1),
    numeric: true,
  }));
  const some = isCrowd() && !allRows;
  const listed = some ? byConcern().slice(0, FIRST_ROWS) : workers;
  const writeLoss = format.distinctly(listed.map(({ loss }) => loss));
  const fresh = table(
    ["Worker", "State", ...figures],
    listed.map((one) => row(one, writeLoss)),
    "Workers",
  );
  // The scroller stays, so that a refresh keeps its place and its focus.
  const scroller = part("table").querySelector(".scroller");
  if (scroller) fill(scroller, fresh.firstChild);
  else part("table").append(fresh);
  part("rows").hidden = !isCrowd();
  part("rows-note").textContent = some
    ? `${FIRST_ROWS} workers: those in trouble, and then the slowest outside backward`
    : "All workers, by rank";
  part("rows-toggle").textContent = some
    ? `Show all ${format.integer(workers.length)}`
    : `Show ${FIRST_ROWS}`;
}

function showRanks() {
  const links = workers.map(rankLink);
  const signature = links.map((link) => [link.href, link.title, link.firstChild.className]).join();
  if (signature === linked) return;
  linked = signature;
  // A crowd's list scrolls, so those in trouble come first.
  if (isCrowd()) links.sort((a, b) => b.childElementCount - a.childElementCount);
  fill(part("ranks"), links);
}

function show() {
  const views = blamed().map((finding) => findingView(finding, [], { linked: false }));
  fill(
    part("blame"),
    views.slice(0, OPEN_FINDINGS),
    views.length > OPEN_FINDINGS &&
      h(
        "details",
        {},
        h("summary", {}, `${views.length - OPEN_FINDINGS} more`),
        views.slice(OPEN_FINDINGS),
      ),
  );
  showTiles();
  showRanks();
  showTable();
  cards.forEach((card) => card.draw());
}

part("charts").append(...cards.map((card) => card.element));
part("rows-toggle").onclick = () => {
  allRows = !allRows;
  showTable();
};
run.onState(() => workers.length && show());
run.watch(async () => {
  ({ workers } = await run.get("workers/figures", { worker: null }));
  show();
});
