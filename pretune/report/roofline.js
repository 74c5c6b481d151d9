// The roofline. It is drawn at the width that it is shown at, so that its text keeps its size.

const LINE_HEIGHT = 15;
const MOST_POINTS = 2000;
const REACH = 14; // pixels from the pointer within which a point is meant
const CROWD = 4; // points that are nearer to each other cannot be told apart by pointing

const label = (x, y, anchor, text, more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, text);
const rule = (x1, y1, x2, y2) => svg("line", { x1, y1, x2, y2, class: "grid" });
const busyTime = (row) => calls(row) * row.results[0].served_us;
const intensity = (row) => row.flops / row.moved_bytes;
const tflops = (row, time) => row.flops / row.results[0][time] / 1e6;

function logAxis(values, from, to) {
  const [low, high] = [Math.log10(Math.min(...values)) - 0.15, Math.log10(Math.max(...values)) + 0.2];
  const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) {
    for (const lead of Math.abs(to - from) / (high - low) < 130 ? [1] : [1, 2, 5]) ticks.push(lead * 10 ** power);
  }
  const [least, most] = [10 ** low, 10 ** high];
  const valueAt = (position) => 10 ** (low + ((position - from) / (to - from)) * (high - low));
  return Object.assign(place, { least, most, valueAt, ticks: ticks.filter((tick) => tick >= least && tick <= most) });
}

function roofLines(roofs, slope, x, y, left) {
  const start = Math.max(x.least, y.least / slope);
  let lineY = -Infinity;
  return roofs.flatMap(([dtype, peak]) => {
    const corners = [[start, start * slope], [peak / slope, peak], [x.most, peak]];
    lineY = Math.max(y(peak), lineY + LINE_HEIGHT);
    // Labels stand left of the slope, since the problems crowd under the roofs.
    const end = Math.max(x(y.valueAt(lineY) / slope) - 10, left + 115);
    return [
      svg("polyline", { class: "roof", points: corners.map(([across, up]) => `${x(across)},${y(up)}`).join(" ") }),
      label(end, lineY, "end", `${dtype} ${figure(peak)} TFLOP/s`, { class: "strong ceiling" }),
    ];
  });
}

// `rows` come largest first. Each dot and ring is one of the `spots`.
function drawRoofline(rows, ceilings, width) {
  const height = Math.max(300, Math.min(460, 0.75 * width));
  const slope = ceilings ? ceilings.bandwidth_gbs / 1e3 : 0;
  const roofs = Object.entries(ceilings?.tflops ?? {})
    .filter(([dtype]) => rows.some((row) => row.problem.dtype === dtype))
    .sort((a, b) => b[1] - a[1]);
  const [left, right, top, bottom] = [58, width - 10, 8, height - 38];
  const x = logAxis([...rows.map(intensity), ...roofs.flatMap(([, peak]) => [peak / slope / 8, (2 * peak) / slope])], left, right);
  const speeds = rows.flatMap((row) => [tflops(row, "served_us"), tflops(row, "baseline_us")]);
  const y = logAxis([...speeds, ...roofs.map(([, peak]) => peak)], bottom, top);
  const spots = [];
  const marks = rows.map((row) => {
    const [cx, cy, was] = [x(intensity(row)), y(tflops(row, "served_us")), y(tflops(row, "baseline_us"))];
    const r = 3 + 5 * Math.sqrt(busyTime(row) / busyTime(rows[0]));
    const moved = Math.abs(was - cy) > 3;
    const trail = moved ? [svg("line", { x1: cx, x2: cx, y1: was, y2: cy }), svg("circle", { class: "before", cx, cy: was, r: 2.5 })] : [];
    const mark = svg("g", { class: `mark ${hue(row.problem.op)}`, "data-key": row.key }, trail, svg("circle", { cx, cy, r }));
    spots.push({ row, mark, cx, cy, handicap: 0 }, ...(moved ? [{ row, mark, cx, cy: was, handicap: 1.5 }] : []));
    return mark;
  });
  const plot = svg(
    "svg",
    { width, height, role: "img", "aria-label": "Roofline: speed against arithmetic intensity" },
    x.ticks.flatMap((tick) => [rule(x(tick), top, x(tick), bottom), label(x(tick), bottom + 15, "middle", figure(tick))]),
    y.ticks.flatMap((tick) => [rule(left, y(tick), right, y(tick)), label(left - 6, y(tick) + 4, "end", figure(tick))]),
    label((left + right) / 2, height - 4, "middle", "FLOP per byte"),
    label(0, 0, "middle", "TFLOP/s", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    roofLines(roofs, slope, x, y, left),
    marks,
  );
  return { plot, spots };
}

// The spot whose centre is nearest, whichever is drawn on top, and the problems of all that lie as good as on it.
function pointedAt(event, { plot, spots }) {
  const corner = plot.getBoundingClientRect();
  const pointer = { cx: event.clientX - corner.left, cy: event.clientY - corner.top };
  const apart = (a, b) => Math.hypot(a.cx - b.cx, a.cy - b.cy);
  const distance = (spot) => apart(spot, pointer) + spot.handicap;
  const nearest = spots.reduce((best, spot) => (distance(spot) < distance(best) ? spot : best));
  if (distance(nearest) > REACH) return null;
  return { ...nearest, crowd: new Set(spots.filter((spot) => apart(spot, nearest) <= CROWD).map((spot) => spot.row)) };
}

function rooflinePlot(rows, ceilings, open) {
  const shown = [...rows].sort((a, b) => busyTime(b) - busyTime(a)).slice(0, MOST_POINTS);
  const readout = html("p", { class: "caption readout" });
  let drawing, pressed;
  function point(spot) {
    frame.querySelector(".pointed")?.classList.remove("pointed");
    spot?.mark.classList.add("pointed");
    const others = spot?.crowd.size > 1 ? `, and ${whole(spot.crowd.size - 1)} more at this point` : "";
    readout.textContent = spot ? `${spot.row.label}: ${outcome(spot.row)}${others}` : "Point at a dot for its name. A click opens its row.";
  }
  const frame = html("div", {
    class: "frame",
    pointermove: (event) => point(pointedAt(event, drawing)),
    pointerleave: () => point(null),
    pointerup: (event) => (pressed = pointedAt(event, drawing)), // a click's own position is rounded to whole pixels
    click: () => pressed && open(pressed.row, pressed.crowd),
  });
  function redraw() {
    drawing = drawRoofline(shown, ceilings, frame.clientWidth);
    frame.replaceChildren(drawing.plot);
  }
  point(null);
  const rings = isMeasured(shown[0]) ? "baseline" : "heuristic";
  const memory = ceilings ? `Memory: ${figure(ceilings.bandwidth_gbs)} GB/s.` : "This target has no measured ceilings.";
  return { redraw, nodes: [caption(`Rings are the ${rings}; dots grow with the time that they take. ${memory}`), frame, readout] };
}
