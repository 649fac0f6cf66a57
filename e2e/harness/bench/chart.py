"""Draws the chart of docs/design/performance.md from that page's own table, so that the two cannot differ."""

import re
from xml.sax.saxutils import escape

from .. import ROOT

PAGE = ROOT / "docs/design/performance.md"
CHART = ROOT / "docs/design/performance.svg"
ROW = re.compile(r"^\| *([^|]*?) *\| ([^|]+) \| ([\d.]+)(?: \| [\d.]+){4} \|$", re.MULTILINE)
WIDTH, LABELS, LONGEST, LINE = 720, 170, 490, 20


def _races() -> dict[str, list[tuple[str, float]]]:
    races: dict[str, list[tuple[str, float]]] = {}
    title = ""
    for work, tool, seconds in ROW.findall(PAGE.read_text()):
        title = work or title
        races.setdefault(title, []).append((tool.replace("`", ""), float(seconds)))
    return {title: runs for title, runs in races.items() if len(runs) > 1}


def draw() -> str:
    shapes, top = (
        ['<text x="10" y="20" fill="#57606a">Seconds; shorter is better. Each group has its own scale.</text>'],
        24,
    )
    for title, runs in _races().items():
        top += LINE + 8
        shapes.append(f'<text x="10" y="{top}" font-weight="bold">{escape(title)}</text>')
        for tool, seconds in runs:
            top += LINE
            length = round(LONGEST * seconds / max(time for _, time in runs))
            colour = "#0969da" if tool.startswith("Sluice") else "#afb8c1"
            shapes += [
                f'<text x="{LABELS - 8}" y="{top}" text-anchor="end">{escape(tool)}</text>',
                f'<rect x="{LABELS}" y="{top - 12}" width="{length}" height="15" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6}" y="{top}">{seconds:.1f}</text>',
            ]
    size = f'width="{WIDTH}" height="{top + LINE}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
