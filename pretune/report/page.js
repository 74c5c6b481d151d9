// Fills the page's sections from the findings.

const targets = findings.totals.map((totals) => totals.target);
const rows = findings.problems;
const first = (name) => (row) => row.results[0][name];

function show(id, nodes) {
  const section = document.getElementById(id);
  section.append(...nodes);
  section.hidden = !nodes.length;
}

// The figures of `gain` are those of its own problems, which may be few of the workload's.
function scope(gain) {
  const problems = Object.values(totals.statuses).reduce((sum, count) => sum + count);
  return { problems, part: gain.problems < problems && `${whole(gain.problems)} of ${whole(problems)}` };
}

function timeBars(gain) {
  const { part } = scope(gain);
  const bar = (name, time, kind) => [
    html("span", {}, name),
    html("div", { class: `bar ${kind}`, style: `width: ${(100 * time) / Math.max(gain.baseline_us, gain.served_us)}%` }),
    html("b", {}, duration(time)),
  ];
  const measured = gain === totals.measured;
  return [
    ...(part ? [html("small", {}, `Only ${part} problems`)] : []),
    ...bar(measured ? "Baseline" : "Heuristic", gain.baseline_us, "before"),
    ...bar("Served", gain.served_us, measured ? "" : "before"),
  ];
}

function keyFigures(gain) {
  const { problems, part } = scope(gain);
  const note = [part && `${part} problems only`, gain !== totals.measured && "against the heuristic only"].filter(Boolean).join(", ");
  const tone = note ? "partial" : "";
  return [
    ["Problems tuned", whole(totals.problems), `of ${whole(problems)}; ${whole(totals.served)} served by a plan`],
    [SAVED, toned(duration(gain.baseline_us - gain.served_us), tone), note],
    ["Speedup of the kernels", toned(times(gain.speedup), tone), note],
    ["Geometric mean", toned(times(gain.geomean_speedup), tone), note],
    ["Largest speedup", toned(times(gain.largest_speedup), tone), note],
    ["Time spent tuning", duration(totals.tuning_s * 1e6)],
  ].map(([name, value, small]) => html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, small))));
}

function allProblems() {
  const baseline = (time, row) => [duration(time), row.results[0].baseline.wrong ? remark("wrong", "loss") : !isMeasured(row) && remark("heuristic only", "warn")];
  const gain = (text, row) => (isMeasured(row) ? text : toned(`(${text})`, "partial"));
  const speedup = (ratio, row) => gain(isMeasured(row) && ratio > 1 ? toned(times(ratio), "gain") : times(ratio), row);
  const served = (time, row) => [duration(time), estimated(row.results[0])];
  const runs = (text, { results: [{ held_back, status, plans, ranges, served_plan_id }] }) => [
    toned(text, status === "failed" ? "loss" : ""),
    ranges.length === 1 && remark(`in the range ${ranges[0].sizes}`, "partial"),
    status === "tuned" && !served_plan_id && !held_back && remark(prose(plans.length ? `best plan: ${plans[0].verdict}` : "no plan was kept"), "partial"),
    held_back && remark([`${times(held_back.speedup)} with `, html("code", {}, held_back.option)], "warn"),
  ];
  const ofRoofline = ({ results: [{ roofline, served_us }] }) => roofline && served_us && roofline.floor_us / served_us;
  return problemTable({
    rows,
    targets,
    sortBy: SAVED,
    filters: {
      "All problems": () => true,
      ...Object.fromEntries(Object.entries(ops).map(([op, name]) => [capital(name), (row) => row.problem.op === op])),
      "Served by a plan": first("served_plan_id"),
      "Held back by the workspace limit": first("held_back"),
      "With no measured baseline": (row) => isTuned(row) && !isMeasured(row),
      "Without a plan": (row) => !row.results[0].served_plan_id,
      "Not tuned": (row) => !isTuned(row),
    },
    columns: [
      { name: totals.per_step ? "Calls per step" : "Calls", value: calls, show: figure },
      { name: "Baseline", value: first("baseline_us"), show: baseline },
      { name: "Served", value: first("served_us"), show: served },
      { name: "Speedup", value: first("speedup"), show: speedup },
      { name: SAVED, value: saved, show: (time, row) => gain(duration(time), row) },
      { name: "Rate", value: first("rate"), unit: first("rate_unit"), show: (rate, row) => [`${figure(rate)} `, html("small", {}, row.results[0].rate_unit)] },
      { name: "Of roofline", value: ofRoofline, show: percent },
      { name: "What runs", value: (row) => whatRuns(row.results[0]), show: runs, text: true },
    ],
  });
}

function comparison({ differences, common, first_us, second_us, slower, faster, missing, noise }) {
  const time = (i) => (row) => row.results[i].served_us;
  const ratio = (row) => (time(0)(row) && time(1)(row) ? time(1)(row) / time(0)(row) : null);
  const tone = (value) => (value > 1 + noise ? "loss" : value !== null && 1 > value * (1 + noise) ? "gain" : "");
  const signed = (value, text) => (value > 0 ? "+" : "") + text;
  const change = (value) => toned(signed(value - 1, `${(100 * (value - 1)).toFixed(1)}%`), tone(value));
  const plan = (i) => ({ name: `Runs on ${"AB"[i]}`, value: (row) => whatRuns(row.results[i]), show: String, text: true });
  const difference = totals.per_step ? "Per step" : "Difference";
  const table = problemTable({
    rows,
    targets,
    page: 10,
    sortBy: difference,
    filters: {
      "All problems": () => true,
      "Slower on B": (row) => tone(ratio(row)) === "loss",
      "Faster on B": (row) => tone(ratio(row)) === "gain",
      "Not tuned on both": (row) => ratio(row) === null,
    },
    columns: [
      ...[0, 1].map((i) => ({ name: "AB"[i], value: time(i), show: (us, row) => [duration(us), estimated(row.results[i])] })),
      { name: "Change", value: ratio, show: change },
      { name: difference, value: (row) => ratio(row) && calls(row) * (time(1)(row) - time(0)(row)), show: (us) => signed(us, duration(us)) },
      plan(0),
      plan(1),
    ],
  });
  const verdict = common
    ? [
        `From A to B, the time of the ${whole(common)} tuned on both goes from ${duration(first_us)} to ${duration(second_us)}${totals.per_step ? " per step" : ""} (`,
        change(second_us / first_us),
        "). ",
        toned(`${whole(slower)} slower`, slower ? "loss" : ""),
        ` and ${whole(faster)} faster by more than ${percent(noise)}.`,
      ]
    : ["No problem is tuned on both."];
  return [
    caption("A is ", html("code", {}, targets[0]), " and B is ", html("code", {}, targets[1]), `. B has ${differences.join("; ")}.`),
    html("p", {}, verdict, missing > 0 && ` ${whole(missing)} with a plan on A and none on B.`),
    ...table.nodes,
  ];
}

function failures() {
  const items = rows.flatMap((row) =>
    row.results.flatMap(({ status, detail }, i) => {
      if (!["failed", "damaged", "newer", "untrusted"].includes(status)) return [];
      const [cause, ...rest] = detail.split("\n");
      const trace = rest.length > 0 && html("details", {}, html("summary", {}, "More"), html("pre", {}, rest.join("\n")));
      return html("li", {}, title(row), targets.length > 1 && ` on ${"AB"[i]}`, html("br"), toned(cause, "loss"), trace);
    }),
  );
  const rest = items.length > 20 && html("details", {}, html("summary", {}, `${whole(items.length - 20)} more`), html("ul", {}, items.slice(20)));
  return items.length ? [html("div", {}, html("ul", {}, items.slice(0, 20)), rest)] : [];
}

const problems = allProblems();
// Figures against the heuristic are never mixed with measured ones. A fused alternative has no calls of its own.
const called = rows.filter(calls);
const [gain, plotted] = totals.measured.problems ? [totals.measured, called.filter(isMeasured)] : [totals, called.filter(isTuned)];
const roofline = plotted.length > 0 && rooflinePlot(plotted, totals.ceilings, problems.open);
const inRanges = plotted.filter((row) => row.results[0].ranges.length);
const overSize = inRanges.length > 0 && rangePlots(inRanges, problems.open);
show("ranges", overSize ? overSize.nodes : []);
show("step", gain.problems ? timeBars(gain) : []);
show("figures", gain.problems ? keyFigures(gain) : []);
show("speedups", plotted.length ? speedupPlot(plotted, problems.open) : []);
show("roofline", roofline ? roofline.nodes : []);
show("comparison", findings.comparison ? comparison(findings.comparison) : []);
show("failures", failures());
show("problems", problems.nodes);
show("notes", findings.notes.length ? [html("ul", {}, findings.notes.map((note) => html("li", {}, note)))] : []);
for (const { redraw } of [roofline, overSize].filter(Boolean)) {
  redraw();
  addEventListener("resize", redraw);
}
