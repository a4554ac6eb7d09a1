// Every key's chart and every histogram, in groups.

import { empty } from "base/controls";
import { cached, fill, grouped, h } from "base/dom";
import { here, remember } from "base/route";
import { curveCard } from "charts/curves";
import { histogramCard } from "charts/histogram";
import { follow, shownRuns, updateAll } from "data/runs";
import { HEADLINES, shownKeys } from "views/overview";

// The order of the groups. Those of a user's own keys stand at the "*".
const GROUPS = [
  "nonfinite",
  "main",
  "rewards",
  "histograms",
  "groups",
  "pairs",
  "*",
  "other",
  "clip_ratio",
  "time",
  "throughput",
];
const groupOf = (key) => (HEADLINES.includes(key) ? "main" : key.includes("/") ? key.split("/")[0] : "other");
const rank = (group) => GROUPS.indexOf(GROUPS.includes(group) ? group : "*");
const alphabetically = (a, b) => a.localeCompare(b, "en", { numeric: true });

/** Plot counts and smoothing, which hold for every chart. */
export function chartSettings() {
  const set = (settings) => {
    remember(settings);
    updateAll();
  };
  const { counts, smooth } = here().params;
  return [
    h(
      "label.field",
      {},
      h("input", {
        type: "checkbox",
        checked: Boolean(counts),
        onchange: ({ target }) => set({ counts: target.checked }),
      }),
      "Plot counts",
    ),
    h(
      "label.field",
      {},
      "Smoothing",
      h("input", {
        type: "range",
        min: 0,
        max: 0.99,
        step: 0.01,
        value: smooth ?? 0,
        onchange: ({ target }) => set({ smooth: Number(target.value) || null }),
      }),
    ),
  ];
}

function charts() {
  const splitsOf = (key) => shownRuns().flatMap((run) => run.charts.find((chart) => chart.key === key)?.splits ?? []);
  const keys = shownKeys().sort((a, b) => HEADLINES.indexOf(a) - HEADLINES.indexOf(b) || alphabetically(a, b));
  return [
    ...keys.map((key) => ({ id: key, key, splits: splitsOf(key), group: groupOf(key), make: () => curveCard(key) })),
    ...shownRuns().flatMap((run) =>
      run.histograms.map(({ key, split }) => ({
        id: JSON.stringify([run.index, key, split]),
        key,
        splits: [split],
        group: "histograms",
        make: () => histogramCard(run, key, split),
      })),
    ),
  ];
}

/** A key is found as the Trainer, W&B and TensorBoard spell it too: eval_reward and eval/reward. */
function isWanted({ key, splits }, filter) {
  const spellings = [
    key,
    ...splits.flatMap((split) => [`${split}_${key}`, `${split}/${key}`, `${split.replace("_", "/")}_${key}`]),
  ];
  return spellings.some((spelling) => spelling.toLowerCase().includes(filter.trim().toLowerCase()));
}

export function curves(params) {
  const [cards, sections, body] = [new Map(), new Map(), h("div")];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter charts",
    "aria-label": "Filter charts",
    value: params.filter,
  });
  function update() {
    const groups = [
      ...grouped(
        charts().filter((chart) => isWanted(chart, filter.value)),
        (chart) => chart.group,
      ),
    ];
    groups.sort(([a], [b]) => rank(a) - rank(b) || alphabetically(a, b));
    fill(
      body,
      groups.map(([name, members]) => {
        const section = cached(sections, name, () => h("section", {}, h("h2", {}, name), h("div.grid")));
        fill(
          section.lastChild,
          members.map((chart) => cached(cards, chart.id, chart.make)),
        );
        return section;
      }),
    );
    if (!groups.length)
      fill(body, empty(filter.value ? "No chart has such a key." : "No metrics have been logged yet."));
  }
  filter.oninput = () => {
    remember({ filter: filter.value });
    update();
    // A card that was filtered out has missed any change since.
    updateAll();
  };
  update();
  const hint = h("span.hint", {}, "Click a point for its examples. Drag to zoom.");
  return [h("div.tools", {}, filter, chartSettings(), hint), follow(body, update)];
}
