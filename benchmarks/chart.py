"""Speedups as bars in an SVG picture. Each bar starts at 1, so a loss points the other way."""

from html import escape

from benchmarks.cells import number

WIDTH, LABELS, FIGURES, BAR, GAP = 720, 190, 50, 14, 10  # pixels
COLOURS = ("#1f6feb", "#8c959f", "#1a7f37")


def svg(heading, ways, rows):
    """`rows` has, by label, a speedup for each of the `ways`."""
    every = [1, *(each for speedups in rows.values() for each in speedups)]

    def x_of(speedup):
        return round(LABELS + (WIDTH - LABELS - FIGURES) * (speedup - min(every)) / (max(every) - min(every)), 1)

    def text(x, y, words, style=""):
        return f'<text x="{x}" y="{y + 11}"{style}>{escape(words)}</text>'

    def bar(left, right, y, colour):
        return f'<rect x="{left}" y="{y}" width="{right - left + 1:.1f}" height="{BAR - 2}" fill="{colour}"/>'

    parts, y = [text(10, GAP, heading, ' font-weight="bold"')], BAR + 2 * GAP
    for x, way, colour in zip(range(LABELS, WIDTH, 150), ways, COLOURS, strict=False):
        parts += bar(x, x + 11, y, colour), text(x + 18, y, way)
    y += BAR
    for label, speedups in rows.items():
        y += GAP
        parts.append(text(LABELS - 10, y + BAR * (len(ways) // 2), label, ' text-anchor="end"'))
        for speedup, colour in zip(speedups, COLOURS, strict=False):
            parts += (
                bar(*sorted(map(x_of, (1, speedup))), y, colour),
                text(x_of(max(1, speedup)) + 7, y, number(speedup)),
            )
            y += BAR
    frame = f'viewBox="0 0 {WIDTH} {y + GAP}" width="{WIDTH}" font-family="sans-serif" font-size="12"'
    lines = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join((*lines, *parts, "</svg>\n"))
