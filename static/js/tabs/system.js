/** A worker's memory and utilisation over time, and its hardware and software. */

import { chartToolbar } from "../charts/toolbar.js";
import { arrange, factCard, fill, h, message } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { state } from "../lib/state.js";
import { chartPool } from "../run/charts.js";
import { run } from "../run/shell.js";

/** Each chart's title, unit, and the labels of its figures. */
const PANELS = [
  ["Process memory", "bytes", { process_memory: "resident" }],
  ["CPU", "percent", { process_cpu: "process, of one core", system_cpu: "machine" }],
  ["Machine memory", "bytes", { system_memory: "in use" }],
  ["Steps a second", "number", { steps_per_second: "steps" }],
  ["Examples a second", "number", { examples_per_second: "examples" }],
  [
    "Memory and disk in use",
    "percent",
    { system_memory_percent: "memory", disk_used_percent: "disk" },
  ],
  ["Disk", "bytes a second", { disk_read: "read", disk_write: "written" }],
  ["Network", "bytes a second", { network_received: "received", network_sent: "sent" }],
  ["Garbage collections", "number", { gc_collections: "in total" }],
  ["Time in garbage collection", "seconds", { gc_time: "in total" }],
  ["Steps and examples", "number", { steps: "steps", examples: "examples" }],
  [
    "Share of time in trainmon",
    "percent",
    {
      listener_cost_percent: "since the start",
      listener_recent_percent: "recent",
      listener_budget_percent: "budget",
    },
  ],
  [
    "Time in trainmon",
    "seconds",
    {
      listener_time: "training thread",
      listener_background_time: "background",
      listener_device_time: "device",
    },
  ],
  ["Steps between gradient norms and phase times", "number", { listener_detail_gap: "steps" }],
];

/** Likewise for the figures `gpu/INDEX/NAME`, with lines for each GPU. */
const GPU_PANELS = [
  ["GPU utilisation", "percent", { utilization: "" }],
  ["GPU memory of the device", "bytes", { memory_used: "used", memory_total: "total" }],
  [
    "GPU memory of the process",
    "bytes",
    { allocated: "allocated", reserved: "reserved", peak_allocated: "peak" },
  ],
  ["GPU temperature, °C", "number", { temperature: "" }],
  ["GPU power, W", "number", { power: "", power_limit: "limit" }],
  [
    "GPU throttled (1) or not (0)",
    "number",
    {
      throttled_by_power: "by power",
      throttled_by_heat: "by heat",
      throttled_by_hardware: "by hardware",
    },
  ],
];

const line = (name, label) => ({ name, series: `system:${name}`, label });

/** With several GPUs, each keeps one colour in all charts. Figures after the first are dashed. */
function gpuLines(labels, names) {
  const gpus = [...new Set(names.flatMap((name) => name.match(/(?<=^gpu\/)[^/]+/) ?? []))];
  const ofEachWorker = gpus.length === 1 && state.get("across");
  return gpus.sort(format.naturally).flatMap((gpu, hue) =>
    Object.entries(labels).map(([figure, label], index) => ({
      ...line(`gpu/${gpu}/${figure}`, `GPU ${gpu} ${label}`.trim()),
      ...(gpus.length > 1 && { hue, dashed: index > 0 }),
      ...(ofEachWorker && { series: `system:gpu/*/${figure}`, label: label || "GPU" }),
    })),
  );
}

const grid = document.querySelector("#charts");
const charts = chartPool();
const noFigures = h(
  "div",
  { class: "card wide" },
  message(
    "No system figures",
    "A listener sends them every few seconds, unless they are switched off.",
  ),
);

function panels(names) {
  const planned = [
    ...GPU_PANELS.map(([title, unit, labels]) => [title, unit, gpuLines(labels, names)]),
    ...PANELS.map(([title, unit, labels]) => [
      title,
      unit,
      Object.entries(labels).map(([name, label]) => line(name, label)),
    ]),
  ];
  const known = new Set(planned.flatMap(([, , lines]) => lines.map(({ name }) => name)));
  const others = names
    .filter((name) => !known.has(name))
    .map((name) => [
      name,
      /percent/.test(name) ? "percent" : /memory|bytes/.test(name) ? "bytes" : "number",
      [line(name, name)],
    ]);
  return [...planned, ...others]
    .map(([title, unit, lines]) => ({
      title,
      unit,
      height: 180,
      lines: lines.filter(({ name }) => names.includes(name)),
    }))
    .filter(({ lines }) => lines.length);
}

const joined = (...parts) => parts.filter(Boolean).join(" ") || null;
const code = (text) => text && h("code", {}, text);

const hardwareFacts = (hardware) => [
  ["CPU", hardware.cpu_model],
  ["Processors", hardware.processors],
  ["Memory", format.bytes(hardware.memory)],
  ["Container's limit", hardware.memory_limit && format.bytes(hardware.memory_limit)],
  ...hardware.devices.map(({ name, description, memory }) => [
    `Device ${name}`,
    joined(description, memory && `(${format.bytes(memory)})`),
  ]),
  ["Machine id", code(hardware.machine_id)],
];

const softwareFacts = (software) => [
  ["Host", software.hostname],
  ["System", joined(software.os, `(${software.architecture})`)],
  ["Python", joined(software.python_implementation, software.python_version)],
  ["Framework", joined(software.framework, software.framework_version)],
  ["Backend", software.backend],
  ["BLAS", software.blas],
  ["Default dtype", software.default_dtype],
  ["trainmon", software.trainmon_version],
  ["Command", code(software.command.join(" "))],
  ["Git commit", code(joined(software.git_commit, software.git_dirty && "(dirty)"))],
  ["Process", code(`${software.pid} (${software.process_id})`)],
  ...Object.entries(software.environment).map(([name, value]) => [name, code(value)]),
];

grid.before(chartToolbar({ clocked: true }));
const refresh = run.watch(async () => {
  const [{ metrics }, report] = await Promise.all([run.get("system"), run.initialization()]);
  const elements = [...charts(panels(metrics.map(({ name }) => name))).values()];
  arrange(grid, elements.length ? elements : [noFigures]);
  const missing = () =>
    message(
      "Not reported",
      "A listener reports it at its start, unless the section is switched off.",
    );
  fill(
    document.querySelector("#tables"),
    factCard("Hardware", report?.hardware ? hardwareFacts(report.hardware) : [], missing()),
    factCard("Software", report?.software ? softwareFacts(report.software) : [], missing()),
  );
});
state.on(["across"], refresh);
