// The speedup plot. It is made of text and boxes, so that a long label wraps.

const MOST_BARS = 16;

function speedupPlot(rows, open) {
  const families = familiesOf(rows);
  const shown = families.slice(0, MOST_BARS);
  const speedups = shown.map(({ speedup }) => speedup);
  const [low, high] = [Math.min(1, ...speedups), Math.max(1.1, ...speedups)];
  const length = (span) => `${(100 * span) / (high - low)}%`;
  const bars = shown.map(({ row, name, saved, ranges }, i) => {
    const style = `margin-left: ${length(Math.min(1, speedups[i]) - low)}; width: ${length(Math.abs(speedups[i] - 1))}`;
    return html(
      "button",
      { class: "speedup mark", title: `${title(row)}\n${outcome(row)}`, click: () => open(row) },
      html("span", { class: "label" }, name),
      html("span", { class: "track" }, html("span", { class: `length ${hue(row.problem.op)}`, style }), times(speedups[i])),
      html("span", { class: "number" }, duration(saved), estimated({ ranges })),
    );
  });
  const which = families.length > shown.length ? `The ${shown.length} of ${whole(families.length)} that save most` : "By time saved";
  return [
    html("h2", {}, isMeasured(rows[0]) ? "Speedup over the baseline" : "Against the heuristic only: not a measured gain"),
    caption(`${which}. Bars start at 1×.`, legend(shown.map(({ row }) => row))),
    html("div", { class: "speedup" }, html("small", {}, SAVED)),
    ...bars,
  ];
}
