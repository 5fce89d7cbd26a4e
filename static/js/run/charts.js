/** Line charts of the page's run, marked with its attempts, forks, findings, spikes and skips. */

import { cards } from "../charts/card.js";
import { LineChart } from "../charts/line.js";
import { lineRamp, seriesColour, token } from "../lib/colours.js";
import { dateTime, findingName, integer } from "../lib/format.js";
import { WATCHED_LOSS, axisOf, isDetail, isUsers } from "../lib/metrics.js";
import { state } from "../lib/state.js";
import { noteMarks, offerNotes } from "../team/notes.js";
import { forkMarks } from "./lineage.js";
import { isCrowd, run } from "./shell.js";

/** Of a crowd, "All workers" draws the range, and the lines of this many that stand out. */
const OUTLIERS = 7;
export const NORM_SERIES = "metric:trainmon/grad_norm";

run.onState(() => cards.forEach((card) => card.draw()));

/** A layer's chart always shows the page's worker: replicas are equal, and shards are merged. */
function chosenWorkers(lines) {
  const across = state.get("across");
  const layered = lines.some(({ series }) => !/^(metric|system):/.test(series));
  if (!across || layered) return { worker: [run.worker] };
  const worker = run.state.workers.map((one) => one.worker);
  if (across !== "mean" && isCrowd())
    return { worker, all: true, combine: true, outliers: OUTLIERS };
  return { worker, all: true, combine: across === "mean" };
}

function marks(clocked, isRelevant = () => false) {
  const { workers, diagnosis, skipped, lineage } = run.state;
  const attempts = workers.find((one) => one.worker === run.worker)?.attempts ?? [];
  const resumes = attempts
    .filter((attempt) => !attempt.beside)
    .map((attempt, index) => ({
      kind: "attempt",
      step: clocked ? attempt.started * 1000 : attempt.first_step,
      label: `attempt ${index + 1}`,
      text: `Attempt ${index + 1} began here, ${dateTime(attempt.started)}.`,
    }))
    .filter((mark, index) => index > 0 && mark.step != null);
  if (clocked) return resumes;
  const rollbacks = [...new Set(attempts.flatMap((attempt) => attempt.rollbacks))].map((step) => ({
    kind: "attempt",
    step,
    label: "rollback",
    text: `The training went back to step ${integer(step)}.`,
  }));
  const findings = diagnosis.findings
    .filter((one) => [one.worker, one.rank].includes(run.worker) && one.severity !== "info")
    .filter((one) => !one.caused_by || isRelevant(one))
    .map((finding) => ({
      kind: finding.severity,
      step: finding.step,
      label: findingName(finding),
      text: finding.message.replaceAll("`", ""),
    }));
  const skips = skipped.map((step) => ({
    kind: "skipped",
    step,
    text: `Step ${integer(step)} was skipped: its gradients were thrown away.`,
  }));
  return [...forkMarks(lineage), ...resumes, ...rollbacks, ...findings, ...skips];
}

/** Whether the lines are those of a script whose steps are not the updates that marks count. */
const hasOwnSteps = (lines) =>
  run.state.diagnosis.loss === WATCHED_LOSS &&
  lines.some(({ series }) => series.startsWith("metric:") && isUsers(series.slice(7)));

/** The spikes that have a record, for a chart of the loss or of the gradient norm. */
function spikeMarks(lines) {
  const { spikes, diagnosis } = run.state;
  const losses = ["loss", diagnosis.loss].map((name) => `metric:${name}`);
  const watched = ({ series }) => losses.includes(series) || series.startsWith(NORM_SERIES);
  return (lines.some(watched) ? spikes : []).map((step) => ({
    kind: "spike",
    step,
    text: `The spike of step ${integer(step)} has a record.`,
    open() {
      if (document.querySelector("#spike")) state.set({ spike: step, of: null });
      else location.assign(run.link("spikes", { spike: step }));
    },
  }));
}

/**
 * A LineChart of `lines`, which its `setLines` changes. A line's `depth`, from 0 to 1, colours it
 * by its place in the model, and its `hue` by a place in the palette. It marks root causes, and
 * the symptoms that `showsSymptom` picks.
 * @typedef {{series: string, label: string, depth?: number, hue?: number, dashed?: boolean}} Line
 * @param {{lines: Line[]}} options And a LineChart's.
 */
export function runChart({ lines, ...options }) {
  const clocked = lines.some(({ series }) => series.startsWith("system:"));
  const declaredX = () => axisOf(lines[0]?.series.match(/^metric:(.+)$/s)?.[1]);
  let axis = declaredX();
  const chart = new LineChart({
    ...options,
    clocked,
    declaredX,
    requests() {
      const whose = chosenWorkers(lines);
      const some = whose.worker.length > 1 ? lines.map((line) => [line]) : [lines];
      return some
        .filter((own) => own.length)
        .map((own) => ({ run: [run.id], ...whose, series: own.map((line) => line.series) }));
    },
    style({ series, worker }, request, place) {
      const index = Math.max(
        lines.findIndex((line) => line.series === series),
        0,
      );
      const { label = series, depth, hue = index, dashed } = lines[index] ?? {};
      if (request.outliers && worker == null) {
        return { label: `${label}, mean`, colour: token("muted"), dashed: index % 2 === 1 };
      }
      if (request.worker.length === 1 || worker == null) {
        return { label, dashed, colour: depth == null ? seriesColour(hue) : lineRamp(depth) };
      }
      const colour = request.outliers
        ? seriesColour((place + OUTLIERS) % (OUTLIERS + 1))
        : lineRamp(worker / request.worker.at(-1));
      return { label: `${label}, worker ${worker}`, colour, dashed: index % 2 === 1 };
    },
    remark() {
      const { worker, outliers } = chosenWorkers(lines);
      const thinned = run.state.notices["light steps"] && lines.some((l) => isDetail(l.series));
      const parts = [
        outliers &&
          `The range of ${integer(worker.length)} workers, and ${outliers} that stand out`,
        thinned && "Later taken only every so often, because the steps are short",
      ];
      return parts.filter(Boolean).join(". ");
    },
    marks: () => [
      ...(clocked ? [] : noteMarks(run)),
      ...(hasOwnSteps(lines)
        ? []
        : [...spikeMarks(lines), ...marks(clocked, options.showsSymptom)]),
    ],
  });
  if (!clocked) offerNotes(run, chart);
  return Object.assign(chart, {
    setLines(fresh) {
      if (JSON.stringify(fresh) === JSON.stringify(lines) && axis === declaredX()) return;
      lines = fresh;
      axis = declaredX();
      chart.refresh();
    },
  });
}

/** Keeps the charts of a changing list of panels, each with a `title`, `lines` and chart options. */
export function chartPool() {
  let charts = new Map();
  /** @returns {Map<object, HTMLElement>} Each panel's element. Charts of other panels are closed. */
  return (panels) => {
    const before = charts;
    charts = new Map();
    for (const panel of panels) {
      const key = panel.key ?? panel.title;
      const chart = before.get(key) ?? runChart({ ...panel, actions: panel.makeActions?.() });
      chart.setLines(panel.lines);
      chart.rename(panel.title, panel.note);
      charts.set(key, chart);
      before.delete(key);
    }
    before.forEach((chart) => chart.destroy());
    return new Map(panels.map((panel) => [panel, charts.get(panel.key ?? panel.title).element]));
  };
}
