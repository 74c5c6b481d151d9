"use strict";
// Elements, figures and the findings. Text only ever enters the page as text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

// The parser supplies the SVG namespace, so that the page holds no address at all.
const SVG = Object.assign(document.createElement("div"), { innerHTML: "<svg></svg>" }).firstChild.namespaceURI;
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

const caption = (...text) => html("p", { class: "caption" }, ...text);
const whole = (count) => count.toLocaleString("en");
const times = (ratio) => `${ratio.toFixed(2)}×`;
const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const figure = (value) => (value >= 1000 ? whole(Math.round(value)) : String(Number(value.toPrecision(3))));

function duration(microseconds) {
  const magnitude = Math.abs(microseconds);
  const [scale, unit] = magnitude >= 1e6 ? [1e6, "s"] : magnitude >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  const value = magnitude / scale;
  return `${(microseconds / scale).toFixed(value >= 100 || !value ? 0 : value >= 10 ? 1 : 2)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${figure(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// Text in which `this` is code.
const prose = (text) => text.split("`").map((part, i) => (i % 2 ? html("code", {}, part) : part));
const toned = (text, tone) => html("span", { class: tone }, text);
const remark = (text, tone) => html("small", { class: `remark ${tone}` }, text);
const estimated = ({ ranges }) => ranges.length > 0 && remark("estimated", "partial");
const capital = (text) => text[0].toUpperCase() + text.slice(1);

const { findings, ops } = JSON.parse(document.getElementById("data").textContent);
const [totals] = findings.totals;
const SAVED = totals.per_step ? "Saved per step" : findings.workload.length ? "Saved in all" : "Saved per call";
const hue = (op) => `hue${Object.keys(ops).indexOf(op) % 8}`;
const legend = (rows) =>
  Object.entries(ops)
    .filter(([op]) => rows.some((row) => row.problem.op === op))
    .flatMap(([op, name]) => [" ", toned(`● ${name}`, hue(op))]);

const isTuned = (row) => row.results[0].status === "tuned";
const isMeasured = (row) => isTuned(row) && row.results[0].baseline.source !== "heuristic";
const calls = (row) => row.calls;
const saved = (row) => (isTuned(row) ? calls(row) * (row.results[0].baseline_us - row.results[0].served_us) : null);
const title = (row) => (row.name ? `${row.name}: ${row.description}` : row.description);
const outcome = ({ results: [result] }) => `${duration(result.baseline_us)} → ${duration(result.served_us)} (${times(result.speedup)})`;

// Rows that one family's ranges serve count as one, and any other row stands alone. Those that save most come first.
// A family has the ranges of all its rows, and is named after the row that has most of them, or else saves most.
function familiesOf(rows) {
  const ranges = (row) => row.results[0].ranges;
  const members = new Map();
  for (const row of [...rows].sort((a, b) => ranges(b).length - ranges(a).length || saved(b) - saved(a))) {
    const key = ranges(row)[0]?.family_key ?? row.key;
    if (!members.has(key)) members.set(key, []);
    members.get(key).push(row);
  }
  const families = [...members.values()].map((all) => {
    const total = (time) => all.reduce((sum, row) => sum + calls(row) * row.results[0][time], 0);
    const [row, baseline, served] = [all[0], total("baseline_us"), total("served_us")];
    return {
      row,
      name: row.label + (all.length > 1 ? ` and ${whole(all.length - 1)} more of its family` : ""),
      saved: baseline - served,
      speedup: served ? baseline / served : row.results[0].speedup,
      ranges: all.flatMap(ranges).filter((range, i, known) => known.findIndex(({ sizes }) => sizes === range.sizes) === i),
    };
  });
  return families.sort((a, b) => b.saved - a.saved);
}

function whatRuns({ status, plans, served_plan_id, ranges }) {
  if (ranges.length > 1) return `${ranges.length} ranges`;
  return status === "tuned" ? (plans.find((plan) => plan.id === served_plan_id)?.brief ?? "the baseline") : status;
}
