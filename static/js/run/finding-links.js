/** The links from a finding to the views that show its evidence. */

import { h } from "../lib/dom.js";
import { run } from "./shell.js";

/** By code: `heat_map`, `tab`, `subject` and `unit`, as its rule declares them. */
export const VIEWS = new Map(
  Object.entries(JSON.parse(document.querySelector("#run").dataset.views)),
);

const MOST_LAYERS = 3;
const TABS = {
  memory: "Show the memory →",
  system: "Show the system figures →",
  workers: "Compare the workers →",
};
const SUBJECTS = {
  loss: "the loss",
  norm: "the gradient norm",
  rate: "the learning rate",
  time: "the step time",
  entropy: "the entropy",
  kl: "the KL",
  equal: "the rewards",
};

export const namesLine = ({ message }) => /^[^:]+\.py:\d+: /.test(message);

function link(finding, tab, text, params) {
  const href = run.link(tab, { worker: finding.worker || null, finding: finding.id, ...params });
  return h("a", { href }, text);
}

function mainLink(finding) {
  const { tab, subject, heat_map: map } = VIEWS.get(finding.code) ?? {};
  if (tab || finding.rank != null) {
    const own = finding.rank == null && tab;
    return link(
      finding,
      own || "workers",
      TABS[own || "workers"],
      tab !== "memory" && { finding: null },
    );
  }
  if (namesLine(finding)) return link(finding, "metrics", "Show the code →");
  if (finding.layer != null && (map || subject === "loss")) return null;
  if (map) return link(finding, "model", "Show the layers →");
  return link(finding, "metrics", `Show ${SUBJECTS[subject] ?? "the charts"} →`);
}

export function findingLinks(finding, symptoms) {
  // Each layer opens on the first finding that names it. The others are among the symptoms.
  const layered = [finding, ...symptoms].filter(({ layer }) => layer != null);
  const firsts = [...Map.groupBy(layered, ({ layer }) => layer).values()].map(([first]) => first);
  const spike = finding.code === "loss_spike" && /record of step (\d+)/.exec(finding.advice)?.[1];
  const incident = finding.code === "non_finite" && run.state.incident;
  const worker = (finding.rank ?? finding.worker) || null;
  return [
    firsts
      .slice(0, MOST_LAYERS)
      .map((one) =>
        link(one, "model", `Open layer ${one.layer || "(the model)"} →`, { layer: one.layer }),
      ),
    mainLink(finding),
    spike && link(finding, "spikes", "Open the spike →", { spike, finding: null }),
    incident && link(finding, "incident", "Open the incident →", { worker, finding: null }),
  ];
}
