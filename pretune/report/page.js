// Fills the page's sections from the findings.

const findings = JSON.parse(document.getElementById("data").textContent);
const targets = findings.totals.map((totals) => totals.target);
const rows = findings.problems;
const first = (name) => (row) => row.results[0][name];
const toned = (text, tone) => html("span", { class: tone }, text);

function show(id, nodes) {
  const section = document.getElementById(id);
  section.append(...nodes);
  section.hidden = !nodes.length;
}

function stepBars({ heuristic_us, best_us }) {
  const bar = (name, time, kind) => [
    html("span", {}, name),
    html("div", { class: `bar ${kind}`, style: `width: ${(100 * time) / Math.max(heuristic_us, best_us)}%` }),
    html("b", {}, duration(time)),
  ];
  return [...bar("Heuristic", heuristic_us, "before"), ...bar("Tuned", best_us, "")];
}

function keyFigures({ speedup, geomean_speedup, statuses, tuning_s }, tuned) {
  const problems = Object.values(statuses).reduce((sum, count) => sum + count);
  return Object.entries({
    "Speedup of the step's kernels": times(speedup),
    "Geometric mean": times(geomean_speedup),
    "Largest speedup": times(Math.max(...tuned.map(first("speedup")))),
    "Problems tuned": `${whole(statuses.tuned)} of ${whole(problems)}`,
    "Time spent tuning": duration(tuning_s * 1e6),
  }).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
}

function allProblems() {
  const plan = (row) => row.results[0].plans[0]?.brief ?? row.results[0].status;
  return problemTable({
    rows,
    targets,
    sortBy: "Saved per step",
    filters: {
      "All problems": () => true,
      Convolutions: (row) => row.problem.op === "conv",
      GEMMs: (row) => row.problem.op === "gemm",
      "Faster than the heuristic": (row) => saved(row) > 0,
      "Without a plan": (row) => !isTuned(row),
    },
    columns: [
      { name: "Calls", value: (row) => row.count, show: whole },
      { name: "Heuristic", value: first("heuristic_us"), show: duration },
      { name: "Tuned", value: first("best_us"), show: duration },
      { name: "Speedup", value: first("speedup"), show: (ratio) => toned(times(ratio), ratio >= 1.02 ? "gain" : "") },
      { name: "Saved per step", value: saved, show: duration },
      { name: "TFLOP/s", value: first("tflops"), show: figure },
      { name: "Of roofline", value: (row) => row.results[0].roofline?.fraction, show: percent },
      { name: "Best plan", value: plan, show: (text) => toned(text, text === "failed" ? "loss" : ""), text: true },
    ],
  });
}

function comparison({ differences, common, first_us, second_us, slower, faster, missing, noise }) {
  const time = (i) => (row) => row.results[i].best_us;
  const ratio = (row) => (time(0)(row) && time(1)(row) ? time(1)(row) / time(0)(row) : null);
  const tone = (value) => (value > 1 + noise ? "loss" : value !== null && 1 > value * (1 + noise) ? "gain" : "");
  const signed = (value, text) => (value > 0 ? "+" : "") + text;
  const change = (value) => toned(signed(value - 1, `${(100 * (value - 1)).toFixed(1)}%`), tone(value));
  const plan = (i) => ({ name: `Plan on ${"AB"[i]}`, value: (row) => row.results[i].plans[0]?.brief ?? row.results[i].status, show: String, text: true });
  const table = problemTable({
    rows,
    targets,
    page: 10,
    sortBy: "Per step",
    filters: {
      "All problems": () => true,
      "Slower on B": (row) => tone(ratio(row)) === "loss",
      "Faster on B": (row) => tone(ratio(row)) === "gain",
      "Not tuned on both": (row) => ratio(row) === null,
    },
    columns: [
      { name: "A", value: time(0), show: duration },
      { name: "B", value: time(1), show: duration },
      { name: "Change", value: ratio, show: change },
      { name: "Per step", value: (row) => ratio(row) && row.count * (time(1)(row) - time(0)(row)), show: (us) => signed(us, duration(us)) },
      plan(0),
      plan(1),
    ],
  });
  const verdict = common
    ? [
        `From A to B, the ${whole(common)} problems tuned on both go from ${duration(first_us)} to ${duration(second_us)} a step (`,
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
      if (!["failed", "damaged", "newer"].includes(status)) return [];
      const [cause, ...rest] = detail.split("\n");
      const trace = rest.length > 0 && html("details", {}, html("summary", {}, "More"), html("pre", {}, rest.join("\n")));
      return html("li", {}, title(row), targets.length > 1 && ` on ${"AB"[i]}`, html("br"), toned(cause, "loss"), trace);
    }),
  );
  const rest = items.length > 20 && html("details", {}, html("summary", {}, `${whole(items.length - 20)} more`), html("ul", {}, items.slice(20)));
  return items.length ? [html("div", {}, html("ul", {}, items.slice(0, 20)), rest)] : [];
}

const tuned = rows.filter(isTuned);
const problems = allProblems();
show("step", tuned.length ? stepBars(findings.totals[0]) : []);
show("figures", tuned.length ? keyFigures(findings.totals[0], tuned) : []);
show("speedups", tuned.length ? speedupPlot(tuned, problems.open) : []);
show("roofline", tuned.length ? rooflinePlot(tuned, findings.totals[0].ceilings, problems.open) : []);
show("comparison", findings.comparison ? comparison(findings.comparison) : []);
show("failures", failures());
show("problems", problems.nodes);
show("notes", findings.notes.length ? [html("ul", {}, findings.notes.map((note) => html("li", {}, note)))] : []);
