// What an opened row shows: the baseline, each plan with why it is served or is not, and the search.

// A narrow window shows the heading in the cell.
const cell = (heading, isText, content) => html("td", { class: isText ? "" : "number", "data-heading": heading }, content);

function planTable({ plans, served_plan_id, held_back }) {
  const tone = (plan) => (plan.id === served_plan_id ? "gain" : plan.id === held_back?.plan_id ? "warn" : "");
  const columns = [
    ["Time", (plan) => duration(plan.time_us)],
    ["L2 flushed", (plan) => duration(plan.flushed_us)],
    ["Workspace", (plan) => size(plan.workspace_bytes)],
    ["Traits", (plan) => html("small", {}, plan.traits.join(", ").replaceAll("_", " ")), true],
    ["Id", (plan) => html("code", {}, plan.id)],
  ];
  const rows = plans.map((plan) =>
    html(
      "tr",
      {},
      html("td", {}, plan.plan, html("span", { class: `remark verdict ${tone(plan)}` }, prose(capital(plan.verdict)))),
      columns.map(([heading, show, isText]) => cell(heading, isText, show(plan))),
    ),
  );
  const headings = columns.map(([heading, , isText]) => html("th", { class: isText ? "" : "number" }, heading));
  return html("table", { class: "plans" }, html("thead", {}, html("tr", {}, html("th", {}, "Plans, best first"), headings)), html("tbody", {}, rows));
}

function resultDetails(result) {
  if (result.status !== "tuned") return [html("p", {}, `No plan: ${result.status}.`), html("pre", {}, result.detail)];
  const { tried, seconds, effort } = result.evidence;
  const timed = `; ${duration(result.heuristic_us)}, or ${duration(result.heuristic_flushed_us)} with L2 flushed`;
  return [
    html("p", {}, prose(`Baseline: ${result.baseline_detail}.`)),
    rangeList(result),
    result.plans.length > 0 && planTable(result),
    html("p", {}, `Heuristic: ${result.heuristic}${result.ranges.length ? "" : timed}.`), // a range does not time it
    html("p", {}, `Search: ${whole(tried)} candidates in ${seconds.toFixed(1)} s at ${effort} effort. Rejected: ${result.rejections}.`),
  ];
}

function details(row, targets) {
  const heading = (i) => targets.length > 1 && html("p", {}, html("b", {}, targets[i]));
  return [
    ...row.results.flatMap((result, i) => [heading(i), ...resultDetails(result)]),
    html("p", {}, html("code", {}, JSON.stringify(row.problem)), html("br"), html("code", {}, `key ${row.key}`)),
  ];
}
