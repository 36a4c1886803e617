"""A bar chart of the main figures, as SVG. It brings its own background, light or dark."""

from html import escape

from benchmarks.peers.conditions import CONDITIONS
from benchmarks.peers.figures import Figure, number
from benchmarks.peers.settings import SYSTEMS

PANELS = [(work, condition) for condition in CONDITIONS for work in ("pipeline", "short")]
WIDTH, HEIGHT, LABEL, BAR, ROW = 430, 178, 165, 180, 24

_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --theirs: #9aa4af }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --ours: #4493f8; --theirs: #5b6570 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
line { stroke: var(--ink) }
.paper { fill: var(--paper) } .ours { fill: var(--ours) } .theirs { fill: var(--theirs) }
.title { font-weight: 600 } .note { fill: var(--faint); font-size: 12px }
"""


def draw(figures: list[Figure], titles: dict[str, str]) -> str:
    groups = ([one for one in figures if (one.measure, one.condition) == key] for key in PANELS)
    panels = [group for group in groups if any(one.system != "bare" for one in group)]
    width, height = 2 * WIDTH, (len(panels) + 1) // 2 * HEIGHT + 30
    size = f'width="{width}" height="{height}"'
    parts = [f"<style>{_STYLE}</style>", f'<rect class="paper" {size} rx="6"/>']
    for place, panel in enumerate(panels):
        row, column = divmod(place, 2)
        parts.append(f'<g transform="translate({column * WIDTH + 16} {row * HEIGHT + 26})">')
        parts += [*_panel(panel, titles[panel[0].measure]), "</g>"]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">',
            "<title>The speed of durable_agent beside its peers</title>",
            *parts,
            _text(16, height - 12, "Bars are medians. Lines span all rounds.", "note"),
            "</svg>\n",
        ]
    )


def _panel(figures: list[Figure], title: str) -> list[str]:
    first, bars = figures[0], [one for one in figures if one.system != "bare"]
    better = "more" if first.unit == "steps/s" else "less"
    note = f"{CONDITIONS[first.condition]}; {first.unit}, {better} is better"
    parts = [_text(0, 0, title, "title"), _text(0, 18, note, "note")]
    scale = BAR / max(max(one.samples) for one in bars)
    for place, one in enumerate(figures):
        y = 42 + place * ROW
        if one not in bars:  # To scale, the limit would dwarf the rest.
            parts.append(_text(0, y, f"{SYSTEMS[one.system]}: {number(one.median)}", "note"))
            continue
        low, high = (LABEL + end(one.samples) * scale for end in (min, max))
        kind = "ours" if one.system == "durable" else "theirs"
        length = f"{one.median * scale:.1f}"
        parts += [
            _text(0, y, SYSTEMS[one.system]),
            f'<rect class="{kind}" x="{LABEL}" y="{y - 13}" width="{length}" height="17" rx="2"/>',
            f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{y - 4.5}" y2="{y - 4.5}"/>',
            _text(high + 6, y, number(one.median)),
        ]
    return parts


def _text(x: float, y: float, text: str, kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y}">{escape(text)}</text>'
