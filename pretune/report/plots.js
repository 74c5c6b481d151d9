// The two plots. Each returns the nodes of its section, and calls `open` with a row that is clicked.

const WIDTH = 600;
const HEIGHT = 380;
const LINE_HEIGHT = 15;
const MOST_BARS = 16;
const MOST_POINTS = 2000;
const GRADIENTS = { backward_data: " dgrad", backward_filter: " wgrad" };

const legend = () => [html("span", { class: "conv" }, "● convolution"), " ", html("span", { class: "gemm" }, "● GEMM")];
const label = (x, y, anchor, text, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, text);
const rule = (x1, y1, x2, y2, kind = "grid") => svg("line", { x1, y1, x2, y2, class: kind });

function mark(row, open, ...shapes) {
  const { heuristic_us, best_us, speedup } = row.results[0];
  const tip = `${title(row)}\n${duration(heuristic_us)} → ${duration(best_us)} (${times(speedup)})`;
  return svg("g", { class: `mark ${row.problem.op}`, click: () => open(row) }, svg("title", {}, tip), ...shapes);
}

// A name that is missing, or that several of `rows` share, gives way to the shape.
function shortName({ name, problem }, rows) {
  const shape = problem.op === "gemm" ? [problem.m, problem.n, problem.k] : problem.weight;
  const gradient = GRADIENTS[problem.direction] ?? "";
  const shared = rows.filter((row) => row.name === name && row.problem.direction === problem.direction).length > 1;
  const letters = [...((!shared && name.replace(gradient, "")) || `${problem.op} ${shape.join("×")}`)];
  const text = letters.length > 22 ? `${letters.slice(0, 21).join("")}…` : letters.join("");
  return text + gradient;
}

function speedupPlot(rows, open) {
  const shown = [...rows].sort((a, b) => saved(b) - saved(a)).slice(0, MOST_BARS);
  const speedups = shown.map((row) => row.results[0].speedup);
  const [low, high] = [Math.min(1, ...speedups), Math.max(1.1, ...speedups)];
  const [left, right, top] = [185, WIDTH - 125, 20];
  const pitch = Math.min(42, (HEIGHT - top - 20) / shown.length);
  const bottom = top + pitch * shown.length;
  const x = (speedup) => left + ((speedup - low) / (high - low)) * (right - left);
  const step = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10].find((each) => (high - low) / each <= 6) ?? Math.ceil(high / 5);
  const ticks = Array.from({ length: 7 }, (_, i) => 1 + i * step).filter((tick) => tick <= high + 1e-9);
  const bars = shown.map((row, i) => {
    const [middle, end, height] = [top + pitch * (i + 0.5), x(speedups[i]), Math.min(20, pitch - 7)];
    const width = Math.max(1.5, Math.abs(end - x(1)));
    return mark(
      row,
      open,
      svg("rect", { class: "reach", x: 0, y: middle - pitch / 2, width: WIDTH, height: pitch }),
      label(left - 8, middle + 4, "end", shortName(row, shown), { class: "strong" }),
      svg("rect", { x: Math.min(end, x(1)), y: middle - height / 2, width, height, rx: 2 }),
      label(Math.max(end, x(1)) + 6, middle + 4, "start", times(speedups[i]), { class: "strong" }),
      label(WIDTH, middle + 4, "end", duration(saved(row))),
    );
  });
  const which = rows.length > shown.length ? `The ${shown.length} of ${whole(rows.length)} problems that save most` : "By time saved";
  return [
    caption(`${which}. `, ...legend()),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${bottom + 20}`, role: "img", "aria-label": "Speedup of each problem" },
      ticks.flatMap((tick) => [rule(x(tick), top, x(tick), bottom), label(x(tick), bottom + 15, "middle", `${figure(tick)}×`)]),
      label(WIDTH, 12, "end", "saved per step"),
      bars,
    ),
  ];
}

function logAxis(values, from, to) {
  const [low, high] = [Math.log10(Math.min(...values)) - 0.15, Math.log10(Math.max(...values)) + 0.2];
  const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) {
    for (const lead of high - low > 3 ? [1] : [1, 2, 5]) ticks.push(lead * 10 ** power);
  }
  const [least, most] = [10 ** low, 10 ** high];
  const valueAt = (position) => 10 ** (low + ((position - from) / (to - from)) * (high - low));
  return Object.assign(place, { least, most, valueAt, ticks: ticks.filter((tick) => tick >= least && tick <= most) });
}

function rooflinePlot(rows, ceilings, open) {
  const share = (row) => row.count * row.results[0].best_us;
  const shown = [...rows].sort((a, b) => share(b) - share(a)).slice(0, MOST_POINTS);
  const intensity = (row) => row.flops / row.moved_bytes;
  const before = (row) => row.results[0].tflops / row.results[0].speedup;
  const slope = ceilings ? ceilings.bandwidth_gbs / 1e3 : 0;
  const roofs = Object.entries(ceilings?.tflops ?? {})
    .filter(([dtype]) => shown.some((row) => row.problem.dtype === dtype))
    .sort((a, b) => b[1] - a[1]);
  const [left, right, top, bottom] = [52, WIDTH - 6, 8, HEIGHT - 38];
  const x = logAxis([...shown.map(intensity), ...roofs.flatMap(([, peak]) => [peak / slope / 8, (2 * peak) / slope])], left, right);
  const y = logAxis([...shown.flatMap((row) => [row.results[0].tflops, before(row)]), ...roofs.map(([, peak]) => peak)], bottom, top);
  const start = Math.max(x.least, y.least / slope);
  // Labels stand left of the slope, since the problems crowd under the roofs.
  let baseline = -Infinity;
  const lines = roofs.flatMap(([dtype, peak]) => {
    const corners = [[start, start * slope], [peak / slope, peak], [x.most, peak]];
    baseline = Math.max(y(peak), baseline + LINE_HEIGHT);
    const end = Math.max(x(y.valueAt(baseline) / slope) - 10, left + 115);
    return [
      svg("polyline", { class: "roof", points: corners.map(([across, up]) => `${x(across)},${y(up)}`).join(" ") }),
      label(end, baseline, "end", `${dtype} ${figure(peak)} TFLOP/s`, { class: "strong ceiling" }),
    ];
  });
  const points = shown.map((row) => {
    const [cx, cy, was] = [x(intensity(row)), y(row.results[0].tflops), y(before(row))];
    const r = 3 + 5 * Math.sqrt(share(row) / share(shown[0]));
    const trail = [svg("line", { x1: cx, x2: cx, y1: was, y2: cy }), svg("circle", { class: "before", cx, cy: was, r: 2.5 })];
    return mark(row, open, was - cy > 3 ? trail : [], svg("circle", { cx, cy, r }));
  });
  const measured = ceilings ? `Memory: ${figure(ceilings.bandwidth_gbs)} GB/s.` : "This target has no measured ceilings.";
  return [
    caption(`Rings are the heuristic; dots grow with their share of the step. ${measured}`),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Roofline: speed against arithmetic intensity" },
      x.ticks.flatMap((tick) => [rule(x(tick), top, x(tick), bottom), label(x(tick), bottom + 15, "middle", figure(tick))]),
      y.ticks.flatMap((tick) => [rule(left, y(tick), right, y(tick)), label(left - 6, y(tick) + 4, "end", figure(tick))]),
      label((left + right) / 2, HEIGHT - 4, "middle", "FLOP per byte"),
      label(0, 0, "middle", "TFLOP/s", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
      lines,
      points,
    ),
  ];
}
