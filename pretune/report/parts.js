"use strict";
// Elements and figures. Text only ever enters the page as text nodes.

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

const isTuned = (row) => row.results[0].status === "tuned";
const saved = (row) => (isTuned(row) ? row.count * (row.results[0].heuristic_us - row.results[0].best_us) : null);
const title = (row) => (row.name ? `${row.name}: ${row.description}` : row.description);
