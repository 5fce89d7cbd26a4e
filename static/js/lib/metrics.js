/** What can be told from a metric's name, and what runs have declared about it. */

import { naturally } from "./format.js";
import { importance } from "./importance.js";

export const OWN_PREFIX = "trainmon/";
/** The loss of a run whose script counts its own steps, while trainmon counts updates. */
export const WATCHED_LOSS = "trainmon/loss";
export const TOKENS = "trainmon/tokens";
/** One chart draws this many numbers of a vector. */
const VECTOR_LINES = 12;
const SPLIT = "(train(?:ing)?|val(?:id(?:ation)?)?|eval|test|dev)";
const SPLIT_FIRST = new RegExp(`^${SPLIT}[_/. -](.+)$`, "is");
const SPLIT_LAST = new RegExp(`^(.+)[_/. -]${SPLIT}$`, "is");
const LOWER_IS_BETTER =
  /loss|error|perplexity|(^|[^a-z])(err|cost|time|distance|ppl|r?mse|mae|nll|[wc]er|fid|bp[bcd]|kl|b?ce|xent|latency|[sw]?mape|wape|r?msle|mase|medae|ece|eer|brier|crps|lpips|regret)([^a-z]|$)/i;

/** Whether the user logged this metric. "epoch" does not count, as it needs no chart. */
export const isUsers = (name) => !name.startsWith(OWN_PREFIX) && name !== "epoch";

/** Whether a light step lacks this series. `DETAILS` in `reports/metrics.py` has the same names. */
export const isDetail = (series) =>
  /^metric:trainmon\/(grad_norm|(data|compute|forward|backward|optimizer|validation)_time)/.test(
    series,
  );

/** Whether a chart can have this metric as its x axis. */
export const isAxis = (name) => name === "epoch" || name === TOKENS || isUsers(name);

/** @type {Map<string, {x: ?string, lower_is_better: ?boolean, started: number}>} */
export const definitions = new Map();

/**
 * Takes the API's `definitions`. Those of the run that `started` last win.
 * @returns {boolean} Whether anything has changed.
 */
export function learnDefinitions(fresh, started = 0) {
  let changed = false;
  for (const [name, definition] of Object.entries(fresh)) {
    const known = definitions.get(name);
    if (known?.started > started) continue;
    changed ||= known?.x !== definition.x || known?.lower_is_better !== definition.lower_is_better;
    definitions.set(name, { ...definition, started });
  }
  return changed;
}

/** The x axis that was declared for a metric, as the API names axes. */
export const axisOf = (name) => definitions.get(name)?.x && `metric:${definitions.get(name).x}`;

/** Which extreme is a metric's best value: as declared, or else guessed from its name. */
export const bestOf = (name) =>
  (definitions.get(name)?.lower_is_better ?? LOWER_IS_BETTER.test(name)) ? "min" : "max";

/** `val_loss`, `loss/val` and `train/loss` are all `loss`. */
export const baseName = (name) =>
  name.match(SPLIT_FIRST)?.[2] ?? name.match(SPLIT_LAST)?.[1] ?? name;

export const isHeldOut = (name) => {
  const split = name.match(SPLIT_FIRST)?.[1] ?? name.match(SPLIT_LAST)?.[2];
  return Boolean(split) && !/^train/i.test(split);
};

/** What the run is, and the ranks of its metrics. `losses` are those that its diagnosis names. */
export const importanceOf = (names, losses = []) =>
  importance(names.map(baseName), losses.filter(Boolean).map(baseName));

/** Beside `loss`, Trainer's `train_loss` is only its mean over the whole run. */
const isAfterthought = (name, all) =>
  name !== baseName(name) && !isHeldOut(name) && all.has(baseName(name));

/** Sorts `names`: the main metrics first, then validation and test metrics, then the rest. */
export function byImportance(names, ranks = importanceOf(names)) {
  const all = new Set(names);
  function tier(name) {
    if (vectorChartOf(name) || ranks.isHousekeeping(baseName(name))) return 3;
    if (isAfterthought(name, all)) return 2;
    return ranks.isMain(baseName(name)) ? 0 : 1 + !isHeldOut(name);
  }
  return names
    .map((name) => ({ name, base: baseName(name), tier: tier(name), held: isHeldOut(name) }))
    .sort(
      (a, b) =>
        a.tier - b.tier ||
        ranks.compare(a.base, b.base) ||
        a.held - b.held ||
        // A test set is mostly scored once, at the end.
        /test/i.test(a.name) - /test/i.test(b.name) ||
        naturally(a.name, b.name),
    )
    .map(({ name }) => name);
}

/**
 * The metrics that sum a run up: its training and validation loss, and for each other chart its
 * held-out metric if it has one. A classifier's accuracy comes before its loss.
 */
export function headlineMetrics(names, ranks, most) {
  const worthy = byImportance(names, ranks).filter(
    (name) => !ranks.isHousekeeping(baseName(name)) && !vectorChartOf(name),
  );
  const chosen = [...Map.groupBy(worthy, baseName)].flatMap(([base, members]) => {
    const [trained, held] = [members.find((name) => !isHeldOut(name)), members.find(isHeldOut)];
    return ranks.isLoss(base) ? [trained, held].filter(Boolean) : (held ?? trained);
  });
  const isMain = (name) => ranks.isMain(baseName(name));
  const score = chosen.find((name) => isMain(name) && !ranks.isLoss(baseName(name)));
  const first = ranks.kind === "classifier" && score ? [score] : [];
  return [...new Set([...first, ...chosen])].slice(0, most);
}

export const prefixOf = (name) => (name.indexOf("/") > 0 ? name.slice(0, name.indexOf("/")) : "");

const OWN_UNITS = { "trainmon/mfu": "share", "trainmon/flops_per_second": "FLOPs a second" };

export function unitOf(name) {
  if (!name.startsWith(OWN_PREFIX)) return "number";
  if (name.startsWith(TOKENS)) return "count";
  return OWN_UNITS[name] ?? (name.endsWith("_time") ? "seconds" : "number");
}

/** For `iou/17`, the chart that it shares with its neighbours. Null for any other name. */
function vectorChartOf(name) {
  const [, vector, index] = (isUsers(name) && name.match(/^(.+)\/(0|[1-9]\d{0,2})$/s)) || [];
  if (!vector) return null;
  const first = index - (index % VECTOR_LINES);
  return first ? `${vector}/${first}…` : `${vector}/`;
}

/** Splits the metrics of one chart by their x axes. One part keeps the chart's key. */
function byAxis(key, members) {
  const parts = [...Map.groupBy(members, (name) => axisOf(name) ?? "").values()];
  const keeper = parts.find((part) => part.includes(key)) ?? parts[0];
  return parts.map((part) => [part === keeper ? key : part[0], part]);
}

/**
 * A panel for each metric, with its training and validation together, or for a vector's numbers.
 * Main ones come first.
 */
export function metricPanels(names, ranks = importanceOf(names)) {
  const sorted = (members) =>
    members.toSorted((a, b) => isHeldOut(a) - isHeldOut(b) || naturally(a, b));
  const panels = [...Map.groupBy(names, (name) => vectorChartOf(name) ?? baseName(name))]
    .flatMap(([key, members]) => byAxis(key, sorted(members)))
    .map(([key, members]) => ({
      key,
      title: members.length > 1 ? key.replace(/\/$/, "") : members[0],
      unit: unitOf(key),
      lines: members.map((name) => ({ series: `metric:${name}`, label: name })),
    }));
  const place = new Map(byImportance(names, ranks).map((name, at) => [`metric:${name}`, at]));
  const rank = ({ lines }) => Math.min(...lines.map(({ series }) => place.get(series)));
  return panels.toSorted((a, b) => rank(a) - rank(b));
}

/**
 * The group of a panel: the prefix of its name, or else those of its metrics, as "train and eval".
 */
export function groupOf({ key, lines }) {
  const prefixes = [...new Set(lines.map(({ label }) => prefixOf(label)))];
  if (prefixes.length === 1 && prefixes[0]) return prefixes[0];
  return prefixOf(key) || (prefixes.every(Boolean) ? prefixes.join(" and ") : "");
}
