"""Speedups as bars in an SVG picture. Each bar starts at 1, so a loss points the other way."""

from html import escape

from benchmarks.cells import Case

WIDTH, LABELS, FIGURES, ROW = 720, 190, 100, 24  # pixels
COLOURS = ("#1f6feb", "#1a7f37")


def svg(groups):
    """`groups` has, by heading and then by label, the speedup of each run. A bar is pale where the runs differ."""
    every = [1, *(each for rows in groups.values() for runs in rows.values() for each in runs)]

    def x_of(speedup):
        return round(LABELS + (WIDTH - LABELS - FIGURES) * (speedup - min(every)) / (max(every) - min(every)), 1)

    def text(x, words, style=""):
        return f'<text x="{x}" y="{y + 16}"{style}>{escape(words)}</text>'

    parts, y = [], 0
    for (heading, rows), colour in zip(groups.items(), COLOURS, strict=False):
        y += ROW // 3
        parts.append(text(10, heading, ' font-weight="bold"'))
        y += ROW
        for label, runs in rows.items():
            parts.append(text(LABELS - 10, label, ' text-anchor="end"'))
            for speedup, opacity in ((max(runs), 0.35), (min(runs), 1)):
                left, right = sorted(map(x_of, (1, speedup)))
                size = f'width="{right - left + 1:.1f}" height="{ROW - 8}"'
                parts.append(f'<rect x="{left}" y="{y + 4}" {size} fill="{colour}" opacity="{opacity}"/>')
            parts.append(text(x_of(max(1, *runs)) + 7, Case([{"runs": runs}]).cell("runs")))
            y += ROW
    frame = f'viewBox="0 0 {WIDTH} {y + 10}" width="{WIDTH}" font-family="sans-serif" font-size="13"'
    lines = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join((*lines, *parts, "</svg>\n"))
