/** A chart of stored series, with a legend, a cursor, zoom and trends. */

import { apiUrl, get } from "../lib/api.js";
import { fill, h, iconButton, message } from "../lib/dom.js";

import { state } from "../lib/state.js";
import { axisName, describePlace } from "./axes.js";
import { PlotCard, cards } from "./card.js";
import { moveCursor, nearest, showTooltip } from "./cursor.js";
import { SYMBOLS, lineFigure } from "./figure.js";
import { spikeNear } from "./pointing.js";
import { legendEntry, remarks, tooltipRows } from "./readout.js";
import { readView, setRange } from "./toolbar.js";

/** A legend of more lines than this has no room for their values. */
const MOST_VALUES = 6;
const NEAR_PIXELS = 7;
const CLICK_PIXELS = 12;
/** Pairs of [most lines in the chart, points for each line]. */
const POINTS = [
  [6, 1500],
  [40, 500],
  [Infinity, 100],
];
/** With more lines than this there is no legend. The tooltip still names them. */
const MOST_ENTRIES = 64;

const hasPlace = ({ curve }) => curve.x.some(Number.isFinite);

const eachChart = (action) => () =>
  cards.forEach((card) => card instanceof LineChart && action(card));
state.on(
  ["x", "zoom", "zoom-on", "trend", "trend-on", "smoothing", "superseded", "across"],
  eachChart((chart) => chart.refresh()),
);
state.on(
  ["zoom", "trend", "logy", "logx", "outliers", "drag", "hide", "flip", "wide"],
  eachChart((chart) => chart.draw()),
);

/**
 * @typedef {object} LineOptions
 * @property {string} title
 * @property {string} [key] Names it in the URL, if not its title.
 * @property {string} [note]
 * @property {() => object[]} requests Each has `run` and `series`, and perhaps `worker`, `combine` and
 *   `outliers`. `all` says that `worker` has every worker, so that the URL need not list them.
 * @property {(curve: object, request: object, place: number) => {label: string, colour: string, dashed?: boolean}} style
 * @property {() => import("./figure.js").Mark[]} [marks]
 * @property {() => ?string} [declaredX] The x axis that the run has declared for its series.
 * @property {() => ?string} [remark] What it leaves out, if anything.
 * @property {string} [unit] A key of UNITS.
 * @property {boolean} [log] Whether it is on a log axis unless the user says otherwise.
 * @property {number} [guide] A value to draw a line at.
 * @property {boolean} [clocked] Its series have times and no steps, and are amounts: y starts at 0.
 * @property {Node[]} [actions]
 */

export class LineChart extends PlotCard {
  #shown = null;
  #cursorX = null;
  /** The label of the legend entry under the pointer. */
  #focus = null;

  /** @param {LineOptions} options */
  constructor(options) {
    const { title, key = title } = options;
    const flip = h(
      "button",
      { class: "quiet", title: "Log y axis", onclick: () => state.toggle("flip", key) },
      "log",
    );
    const widen = iconButton("widen", "Enlarge", { onclick: () => state.toggle("wide", key) });
    super({
      height: 220,
      ...options,
      key,
      actions: [widen, options.actions, flip],
      load: () => this.#load(),
      figure: (data) => this.#figure(data),
      csvUrl: () => this.#csvUrl(),
      events: {
        plotly_relayout: (change) => this.#zoomed(change),
        plotly_selected: (selection) =>
          selection?.range && this.#setRange("trend", selection.range.x),
      },
    });
    this.buttons = { flip, widen };
    this.cursor = h("div", { class: "cursor", hidden: true });
    this.legend = h("div", { class: "legend" });
    this.legend.onpointerover = this.legend.onpointerleave = ({ target, pointerType }) => {
      const label = target.closest("button")?.title ?? null;
      if (label === this.#focus || pointerType !== "mouse") return;
      this.#focus = label;
      this.draw();
    };
    this.remarks = h("div", { class: "chart-remarks" });
    this.frame.append(this.cursor);
    this.element.append(this.legend, this.remarks);
    const point = (event) => {
      this.frame.classList.toggle("on-mark", Boolean(this.#markUnder(event)));
      this.#point(this.#spikeAt(event) ?? this.#xAt(event.clientX), event.clientY);
    };
    Object.assign(this.frame, {
      tabIndex: 0,
      role: "application",
      ariaLabel: `${title}. Arrow keys read the values, plus and minus zoom, 0 resets, T gives the trend, and Enter opens a spike.`,
      onpointerdown: point,
      onpointermove: point,
      // On a touch screen the pointer leaves right after a tap, so keep the cursor there.
      onpointerleave: ({ pointerType }) => pointerType === "mouse" && moveCursor(),
      onblur: () => moveCursor(),
      onkeydown: (event) => this.#press(event),
    });
    this.plot.addEventListener("click", (event) => {
      if (event.detail === 2) setRange("zoom", null);
      else this.#markUnder(event)?.open();
    });
  }

  #setRange(key, ends) {
    setRange(key, ends, this.#shown?.view.declared);
  }

  #params(declared) {
    const { x, zoom, trend, smoothing, superseded } = readView(this.options.clocked, declared);
    const [[low, high], [from, to]] = [zoom ?? [], trend ?? []];
    return { x, low, high, trend_low: from, trend_high: to, smoothing, superseded };
  }

  async #load(declared = this.options.declaredX?.() ?? null) {
    const params = this.#params(declared);
    const requests = this.options.requests();
    const count = ({ run, series, worker = [0], combine }) =>
      series.length * (combine ? 1 : run.length * worker.length);
    const lines = requests.reduce((sum, request) => sum + count(request), 0);
    const points = POINTS.find(([most]) => lines <= most)[1];
    const answers = await Promise.all(
      requests.map(({ run, series, worker, all, combine, outliers }) => {
        const whose = all ? { all_workers: true } : { worker };
        return get("curves", { run, series, ...whose, combine, outliers, points, ...params });
      }),
    );
    const curves = answers.flatMap((answer, index) =>
      answer.curves.map((curve) => ({ curve, request: requests[index] })),
    );
    // The declared metric was never logged, or not yet.
    const unplaced = curves.length > 0 && !curves.some(hasPlace);
    if (unplaced && params.x === declared) return this.#load(null);
    return { x: params.x, declared, curves };
  }

  #csvUrl() {
    const requests = this.options.requests();
    const all = (key) => [...new Set(requests.flatMap((request) => request[key]))];
    const means = this.data.curves.filter(({ request }) => request.combine);
    // One mean of all runs needs no list of them, and its rows are told apart by their series.
    const groups = means
      .filter(({ request }) => request.run.length < all("run").length)
      .map(
        ({ curve, request }) =>
          `${request.run.join(",")} ${this.options.style(curve, request).label}`,
      );
    return apiUrl("curves.csv", {
      combine: means.length > 0,
      group: [...new Map(groups.map((group) => [group.split(" ")[0], group])).values()],
      points: POINTS.at(-1)[1],
      run: all("run"),
      series: all("series"),
      ...(requests.some((each) => each.all) ? { all_workers: true } : { worker: all("worker") }),
      ...this.#params(this.data.declared),
    });
  }

  #figure({ x, declared, curves }) {
    const { key, unit, guide, log = false, height, style, marks, clocked } = this.options;
    const view = { ...readView(clocked, declared), x, unit, guide, clocked };
    const [flipped, wide] = ["flip", "wide"].map((list) => state.all(list).includes(key));
    // A tensor of zeros would leave a log axis empty.
    const anyPositive = curves.some(({ curve }) => curve.values.some((value) => value > 0));
    view.log = (view.log || (log && anyPositive)) !== flipped;
    Object.assign(this.buttons.flip, { ariaPressed: view.log });
    Object.assign(this.buttons.widen, { ariaPressed: wide });
    this.element.classList.toggle("wide", wide);
    view.width = this.frame.clientWidth;

    this.#shown = null;
    fill(this.remarks);
    if (!curves.length) return message("No points yet", "They appear here as soon as they arrive.");
    if (!curves.some(hasPlace)) {
      return message(
        `No ${axisName(x)} at these steps`,
        "Log it with them, or choose another x axis.",
      );
    }
    const all = curves.map(({ curve, request }, at) => ({ curve, ...style(curve, request, at) }));
    const lines = all.filter((line) => all.length === 1 || !state.all("hide").includes(line.label));
    view.focus = lines.find((line) => line.label === this.#focus)?.label;
    const figure = lineFigure(lines, marks?.() ?? [], view);
    figure.layout.height = wide ? Math.max(height, 440) : height;
    const { margin, xaxis, yaxis } = figure.layout;
    this.#shown = { all, lines, view, margin, range: [...xaxis.range], marks: figure.marks };
    this.#shown.heights = { range: [...yaxis.range], pixels: figure.layout.height };
    this.cursor.style.cssText = `top:${margin.t}px;bottom:${margin.b}px`;
    this.showCursor(x, this.#cursorX);
    fill(
      this.remarks,
      remarks(lines, figure, view, [
        this.options.remark?.(),
        all.length > MOST_ENTRIES && `${all.length} lines: point at the chart for their names`,
      ]),
    );
    return figure;
  }

  /** Converts between x and pixels from the frame's left edge. */
  #scale() {
    const { view, margin, range } = this.#shown;
    const perPixel = (range[1] - range[0]) / (view.width - margin.l - margin.r);
    const [into, outOf] = view.logX ? [Math.log10, (power) => 10 ** power] : [Number, Number];
    return {
      pixel: (x) => margin.l + (into(x) - range[0]) / perPixel,
      x: (pixel) => outOf(range[0] + (pixel - margin.l) * perPixel),
      ends: range.map(outOf),
    };
  }

  #xAt(clientX) {
    return this.#shown && this.#scale().x(clientX - this.frame.getBoundingClientRect().left);
  }

  #spikeAt({ clientX, clientY, pointerType }) {
    if (!this.#shown) return null;
    const { lines, view, margin, heights } = this.#shown;
    const [[low, high], top, bottom] = [heights.range, margin.t, heights.pixels - margin.b];
    const share = (value) => ((view.log ? Math.log10(value) : value) - low) / (high - low);
    const height = (value) => bottom - share(value) * (bottom - top);
    const frame = this.frame.getBoundingClientRect();
    const reach = pointerType === "touch" ? CLICK_PIXELS : NEAR_PIXELS;
    return spikeNear(
      lines.map(({ curve }) => curve),
      { x: clientX - frame.left, y: clientY - frame.top, reach },
      { pixel: this.#scale().pixel, height, log: view.log, top, bottom },
    );
  }

  /** The nearest of the marks that can be opened, if one is near `x`. */
  #markNear(x) {
    const { pixel } = this.#scale();
    const distance = (mark) => Math.abs(pixel(mark.x) - pixel(x));
    const near = this.#shown.marks.filter((mark) => mark.open && distance(mark) < CLICK_PIXELS);
    return near.toSorted((a, b) => distance(a) - distance(b))[0];
  }

  #markUnder({ clientX, clientY }) {
    const mark = this.#shown && this.#markNear(this.#xAt(clientX));
    if (!mark) return null;
    const { t: above, b: below } = this.#shown.margin;
    const { bottom, height } = this.frame.getBoundingClientRect();
    const y = bottom - below - SYMBOLS[mark.kind].y * (height - above - below);
    return Math.abs(clientY - y) < CLICK_PIXELS ? mark : null;
  }

  #indexAt(curve, x) {
    if (x == null) return curve.x.length - 1;
    const scale = this.#scale();
    return nearest(curve.x, x, scale.x(scale.pixel(x) + 4 * NEAR_PIXELS) - x);
  }

  /** Moves this chart's cursor, and shows the values there in the legend. */
  showCursor(axis, x) {
    if (!this.#shown) return;
    const { all, lines, view } = this.#shown;
    const { pixel, ends } = this.#scale();
    this.#cursorX = axis === view.x && x >= ends[0] && x <= ends[1] ? x : null;
    this.cursor.hidden = this.#cursorX == null;
    this.cursor.style.translate = `${pixel(x)}px`;
    const index = ({ curve }) =>
      all.length > MOST_VALUES ? null : this.#indexAt(curve, this.#cursorX);
    fill(
      this.legend,
      all.length <= MOST_ENTRIES &&
        all.map((line) => legendEntry(line, view, lines.includes(line), index(line))),
    );
  }

  /** Puts the shared cursor on the point nearest to `x`, with a tooltip at `top`. */
  #point(x, top) {
    if (!this.#shown) return;
    const { lines, view, marks } = this.#shown;
    const { pixel } = this.#scale();
    const found = lines
      .map((line) => ({ line, at: this.#indexAt(line.curve, x) }))
      .filter(({ at }) => at >= 0);
    if (!found.length) return moveCursor();
    const distance = ({ line, at }) => Math.abs(line.curve.x[at] - x);
    const { line, at } = found.reduce((best, other) =>
      distance(other) < distance(best) ? other : best,
    );
    const [snapped, step] = [Number(line.curve.x[at]), line.curve.steps[at]];
    moveCursor(view.x, snapped);
    this.pointedStep = step;
    const near = marks.filter((mark) =>
      mark.kind === "skipped"
        ? mark.step === step
        : Math.abs(pixel(mark.x) - pixel(x)) < NEAR_PIXELS,
    );
    showTooltip(
      [
        h("strong", {}, describePlace(view.x, snapped, this.options.clocked ? null : step)),
        ...tooltipRows(found, step, view),
        ...near.slice(0, 3).map((mark) => h("p", {}, mark.text)),
      ],
      this.frame.getBoundingClientRect().left + pixel(snapped),
      top,
    );
  }

  #zoomed(change) {
    const ends = change["xaxis.range"] ?? [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (ends[0] == null) return;
    this.#setRange("zoom", this.#shown.view.logX ? ends.map((end) => 10 ** end) : ends);
  }

  #press(event) {
    if (!this.#shown?.lines.length || event.ctrlKey || event.metaKey || event.altKey) return;
    const { pixel, x: xAt, ends } = this.#scale();
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (direction) {
      const xs = this.#shown.lines[0].curve.x.filter((x) => x >= ends[0] && x <= ends[1]);
      const outside = direction > 0 ? -1 : xs.length;
      const from = this.#cursorX == null ? outside : nearest(xs, this.#cursorX, Infinity);
      const to = Math.min(Math.max(from + direction * (event.shiftKey ? 20 : 1), 0), xs.length - 1);
      if (xs.length) this.#point(xs[to], this.frame.getBoundingClientRect().top);
    } else if (factor) {
      const middle =
        this.#cursorX == null ? (pixel(ends[0]) + pixel(ends[1])) / 2 : pixel(this.#cursorX);
      this.#setRange(
        "zoom",
        ends.map((end) => xAt(middle + (pixel(end) - middle) * factor)),
      );
    } else if (event.key === "0") setRange("zoom", null);
    else if (event.key === "t") this.#setRange("trend", ends);
    else if (event.key === "Enter" && this.#cursorX != null) this.#markNear(this.#cursorX)?.open();
    else return;
    event.preventDefault();
  }
}
