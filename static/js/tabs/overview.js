/** A run at a glance: the verdict, the main figures, and the charts that show how it trains. */

import { chartToolbar } from "../charts/toolbar.js";
import { arrange, factCard, facts, fill, h, message, tile } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { OWN_PREFIX, bestOf, headlineMetrics, isHeldOut, isUsers } from "../lib/metrics.js";
import { showFiles, showUserAlerts } from "../run/annotations.js";
import { chartPool } from "../run/charts.js";
import { KINDS, RATIO_CHART, SIGNS, loadLayers } from "../run/layers.js";
import { showHistory } from "../run/lineage.js";
import { isPinned, listMetrics, pinnablePanels, ranksOf, toolbarChoices } from "../run/panels.js";
import { run } from "../run/shell.js";
import { showBaseline, showProgress } from "../run/standing.js";
import { clippingNote, loadRecent, throughputPanels, throughputTiles } from "../run/throughput.js";
import { showAlerts, showVerdict } from "../run/verdict.js";

const METRIC_CHARTS = 6;
const METRIC_TILES = 3;
const LINES = 12;
const OPEN_GROUPS = 4;
const WATCHED = ["Gradient norm", "Learning rate"];
const PHASES = { compute_time: "the rest", data_time: "waiting for data" };

const part = (id) => document.getElementById(id);
const toolbar = chartToolbar();
const [metricCharts, layerCharts, trainingCharts] = [chartPool(), chartPool(), chartPool()];
const vitalCharts = chartPool();
const noMetrics = h(
  "div",
  { class: "card" },
  message(
    "No metrics yet",
    "Call ",
    h("code", {}, "listener.step(loss)"),
    " in the loop, or ",
    h("code", {}, "listener.log({…})"),
    ".",
  ),
);
let metrics = [];
let recent = null;

function metricTile(name) {
  const one = metrics.find((metric) => metric.name === name);
  const best = one[bestOf(name)];
  const write = format.distinctly([one.last, best]);
  return tile(
    name,
    write(one.last),
    best == null ? "no finite value" : `${bestOf(name)} ${write(best)}`,
  );
}

function costTile(system) {
  const percent = (name) => `${format.number(system.get(`listener_${name}_percent`), 2)}%`;
  const parts = [
    system.has("listener_recent_percent") && `${percent("recent")} of late`,
    system.has("listener_budget_percent") && `budget ${percent("budget")}`,
  ];
  return tile(
    "trainmon's cost",
    percent("cost"),
    parts.filter(Boolean).join(", ") || "of the time",
  );
}

function showTiles(headline, model, system, recent) {
  const speed = system.get("steps_per_second");
  const [steps, examples] = [system.get("steps"), system.get("examples")];
  // The totals are those of the latest attempt.
  const attempt = run.state.workers
    .find(({ worker }) => worker === run.worker)
    ?.attempts.findLast(({ beside }) => !beside);
  const seconds = attempt?.updated - attempt?.started;
  const live = run.state.run.status === "running" && speed != null;
  fill(
    part("tiles"),
    headline.map(metricTile),
    throughputTiles(metrics, recent),
    steps > 0 &&
      seconds > 0 &&
      tile(
        "Steps a second",
        format.number(live ? speed : steps / seconds, 3),
        examples > 0
          ? `${live ? format.count(system.get("examples_per_second")) : format.count(examples / seconds)} examples a second`
          : `${format.count(steps)} steps`,
      ),
    model &&
      tile(
        "Parameters",
        format.count(model.num_params),
        `${model.class_name}, ${format.plural(model.num_layers, "layer")}`,
      ),
    system.has("process_memory") &&
      tile("Memory", format.bytes(system.get("process_memory")), "of the process"),
    system.has("listener_cost_percent") && costTile(system),
  );
}

function showAbout(model) {
  const { config, notes, id } = run.state.run;
  const settings = (values) =>
    [...format.flatten(values)].map(([key, value]) => [key, format.setting(value)]);
  const described = (group) =>
    settings(group.settings)
      .filter(([, value]) => !["null", "false"].includes(value))
      .map((pair) => pair.join("="))
      .join(", ");
  const optimizers = (model?.optimizers ?? []).flatMap(({ name, class_name: type, groups }) => {
    const rows = groups.map((group, at) => [
      groups.length > 1 ? `Group ${at}` : "Settings",
      described(group),
    ]);
    const rest = rows.splice(OPEN_GROUPS);
    const more = h("details", {}, h("summary", {}, `${rest.length} more`), facts(rest));
    return [[`Optimizer ${name}`, type], ...rows, ["Other groups", rest.length ? more : null]];
  });
  fill(
    part("about"),
    factCard(
      "Config",
      settings(config),
      message("No config", "Pass ", h("code", {}, "config={…}"), " to the listener."),
    ),
    factCard("Run and model", [
      ["Id", h("code", {}, id)],
      ["Notes", notes ? h("span", { class: "notes" }, notes) : null],
      ["Model", model?.class_name],
      ["Layers", model && format.integer(model.num_layers)],
      ["Parameters", model && format.integer(model.num_params)],
      ...optimizers,
    ]),
  );
}

function trainingPanels(recent) {
  const names = metrics.map(({ name }) => name);
  const lines = (test) =>
    names
      .filter((name) => name.startsWith(OWN_PREFIX) && test(name.slice(OWN_PREFIX.length)))
      .map((name) => ({ series: `metric:${name}`, label: name.slice(OWN_PREFIX.length) }));
  const phases = lines((name) => Object.hasOwn(PHASES, name)).map((line) => ({
    ...line,
    label: PHASES[line.label],
  }));
  return [
    {
      title: "Loss at each update",
      note: "These steps count updates, unlike the script's own",
      lines: lines((name) => /^(val_)?loss(\/|$)/.test(name)),
    },
    {
      title: "Gradient norm",
      note: clippingNote(recent),
      log: true,
      lines: lines((name) => name.startsWith("grad_norm")),
    },
    { title: "Learning rate", lines: lines((name) => /^lr(\/|$)/.test(name)) },
    {
      title: "Step time",
      unit: "seconds",
      log: true,
      lines: phases.length ? phases : lines((name) => name === "step_time"),
    },
    ...throughputPanels(metrics),
  ]
    .filter((panel) => panel.lines.length)
    .map(({ lines, note, ...panel }) => ({
      ...panel,
      lines: lines.slice(0, LINES),
      note: lines.length > LINES ? `${LINES} of ${lines.length}; all are under Metrics` : note,
    }));
}

const vitalPanels = () =>
  [...SIGNS]
    .filter(([sign]) => metrics.some(({ name }) => name === OWN_PREFIX + sign))
    .map(([sign, { title }]) => ({
      title,
      lines: [{ series: `metric:${OWN_PREFIX}${sign}`, label: sign }],
    }));

function layerPanels(layers) {
  const flagged = run.state.diagnosis.findings.flatMap(({ layer }) =>
    layer ? layers.resolve(layer) : [],
  );
  const panel = (kind, statistic, options) => {
    const chosen = layers.representatives(kind, LINES, flagged);
    const total = layers.tensors[kind].length;
    return {
      log: true,
      note:
        chosen.length < total
          ? `${chosen.length} of ${format.integer(total)} tensors; all are under Model`
          : "",
      lines: chosen.map(({ name, depth }) => ({
        series: `${kind}.${statistic}:${name}`,
        label: name,
        depth,
      })),
      ...options,
    };
  };
  return [
    panel("updates", "ratio", RATIO_CHART),
    ...["activations", "gradients", "updates"].map((kind) =>
      panel(kind, "std", { title: `${KINDS[kind]}: standard deviation` }),
    ),
  ].filter(({ lines }) => lines.length);
}

/** The pinned ones, and then the most important. Housekeeping is left to Metrics. */
function chosenPanels(panels, ranks) {
  const [pinned, others] = [panels.filter(isPinned), panels.filter((panel) => !isPinned(panel))];
  // Without a model to watch, the script's own rate and gradient norm are the only ones.
  const watched = metrics.some(({ name }) => name.startsWith(`${OWN_PREFIX}lr`));
  const telling = others.filter(({ key }) => !watched || !ranks.isHousekeeping(key));
  const rest = telling.length ? telling : others;
  return [...pinned, ...rest.slice(0, Math.max(METRIC_CHARTS - pinned.length, 0))];
}

/** A policy is judged by its reward. Other runs are judged on held-out data, if they have any. */
function comparedMetrics(headline, { kind }) {
  if (kind === "policy") return headline.slice(0, 1);
  return headline.toSorted((a, b) => isHeldOut(b) - isHeldOut(a)).slice(0, 2);
}

function showSection(name, elements) {
  part(`${name}-title`).hidden = !elements.size;
  arrange(part(name), [...elements.values()]);
}

part("metrics-title").before(toolbar);
showHistory(part("history"), run);
run.onState((overview) => {
  showVerdict(part("verdict"), overview);
  showAlerts(part("alerts"), overview);
  showProgress(part("progress"), overview);
});

// The metrics come first, so that the first chart never waits for a large model's description.
run.watch(async () => {
  const listed = await listMetrics({ wanted: [OWN_PREFIX] });
  metrics = listed.metrics;
  toolbar.offer(toolbarChoices(metrics));
  const ranks = ranksOf(metrics);
  const users = metrics.filter(({ name }) => isUsers(name));
  const panels = pinnablePanels(users, ranks);
  const shown = chosenPanels(panels, ranks);
  // A language model is watched by its gradient norm and its rate as much as by its loss.
  const promoted = ({ title }) => ranks.kind === "language model" && WATCHED.includes(title);
  const showMain = () => [
    ...metricCharts([...shown, ...trainingPanels(recent).filter(promoted)]).values(),
  ];
  const elements = showMain();
  arrange(part("metrics"), elements.length ? elements : [noMetrics]);
  Object.assign(part("more"), {
    hidden: shown.length === panels.length,
    href: run.link("metrics"),
    textContent: `${shown.length} of ${panels.length}${listed.more ? "+" : ""}; see all →`,
  });

  const headline = headlineMetrics(
    users.filter(({ count }) => count).map(({ name }) => name),
    ranks,
    METRIC_TILES,
  );
  let layers, system;
  [layers, system, recent] = await Promise.all([
    loadLayers(run),
    run.get("system"),
    loadRecent(metrics),
  ]);
  showMain();
  showTiles(
    headline,
    layers.model,
    new Map(system.metrics.map(({ name, last }) => [name, last])),
    recent,
  );
  showSection("vitals", vitalCharts(vitalPanels()));
  showSection("layers", layerCharts(layerPanels(layers)));
  showSection(
    "training",
    trainingCharts(trainingPanels(recent).filter((panel) => !promoted(panel))),
  );
  showAbout(layers.model);
  await showBaseline(part("baseline"), comparedMetrics(headline, ranks));
});
showUserAlerts(part("user-alerts"));
showFiles(part("files"));
