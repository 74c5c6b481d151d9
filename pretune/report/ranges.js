// Ranges: the speedup over the size, with a dot for each size that was timed.

const MOST_RANGE_PLOTS = 12;

function drawRanges({ row, ranges }, width) {
  const samples = ranges.flatMap((range) => range.samples);
  const ratio = (sample) => sample.baseline_us / sample.served_us;
  const [left, right, top, bottom, height] = [46, width - 10, 10, 132, 170];
  const x = logAxis(samples.map((sample) => sample.work), left, right);
  const [least, most] = [Math.min(1, ...samples.map(ratio)), Math.max(1.1, ...samples.map(ratio))];
  const y = (value) => bottom - 8 - ((value - least) / (most - least)) * (bottom - 8 - top);
  const marks = ranges.map((range) =>
    svg(
      "g",
      { class: `mark ${range.plan_id ? hue(row.problem.op) : "partial"}` },
      range.varying.length === 1 && svg("polyline", { points: range.samples.map((each) => `${x(each.work)},${y(ratio(each))}`).join(" ") }),
      range.samples.map((each) =>
        svg(
          "circle",
          { class: ratio(each) === 1 ? "mark partial" : "", cx: x(each.work), cy: y(ratio(each)), r: 3.5 },
          svg("title", {}, `${each.sizes}: ${times(ratio(each))}, ${ratio(each) === 1 ? "the baseline" : range.plan}`),
        ),
      ),
    ),
  );
  const ticks = x.ticks.filter((tick) => tick >= 1);
  const apart = Math.ceil((70 * ticks.length) / (right - left));
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": `${row.label}: speedup over size` },
    ticks.filter((_, i) => i % apart === 0).flatMap((tick) => [rule(x(tick), top, x(tick), bottom), label(x(tick), bottom + 15, "middle", figure(tick))]),
    [1, (1 + most) / 2, most].flatMap((tick) => [rule(left, y(tick), right, y(tick)), label(left - 6, y(tick) + 4, "end", times(tick))]),
    label((left + right) / 2, height - 4, "middle", ranges[0].varying.join(" × ")),
    marks,
  );
}

function rangePlots(rows, open) {
  const families = familiesOf(rows);
  const shown = families.slice(0, MOST_RANGE_PLOTS);
  const frames = shown.map(() => html("div", { class: "frame" }));
  const plots = shown.map(({ row, name, speedup, ranges }, i) => {
    const sizes = ranges.map((range) => range.sizes).sort(new Intl.Collator("en", { numeric: true }).compare);
    return html("div", { class: "range" }, html("button", { click: () => open(row) }, `${name}: ${times(speedup)}`), caption(`Ranges: ${sizes.join("; ")}`), frames[i]);
  });
  const which = families.length > shown.length ? `The ${shown.length} of ${whole(families.length)} that save most. ` : "";
  return {
    nodes: [caption(`${which}Each dot is a size that was timed. Where it is grey, the baseline runs.`), html("div", { class: "ranges" }, plots)],
    redraw: () => frames.forEach((frame, i) => frame.replaceChildren(drawRanges(shown[i], frame.clientWidth))),
  };
}

function rangeList({ ranges }) {
  const item = (range) => html("li", {}, `${range.sizes}: ${range.plan}, ${times(range.speedup)} at ${whole(range.samples.length)} sizes timed`);
  return ranges.length > 0 && html("ul", {}, ranges.map(item));
}
