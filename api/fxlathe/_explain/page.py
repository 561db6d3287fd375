"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from fxlathe._explain.blocks import Block
from fxlathe._explain.drawing import draw
from fxlathe._explain.table import NUMERIC, Row, printable

_MOST_BOXES = 120
_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --soft: #59636e; --line: #c9d1d9;
  --fill: #f3f5f7; --ours: #0b6b4b; --ours-fill: #d9f5e8; --note: #8a4b00; }
@media (prefers-color-scheme: dark) { :root { --page: #11151b; --ink: #e6edf3; --soft: #9aa5b1;
  --line: #3d4651; --fill: #1c232c; --ours: #5fdcaa; --ours-fill: #0f3528; --note: #f0b866; } }
body { margin: 0 auto; padding: 24px; max-width: 1200px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; }
h1 { margin: 0; overflow-wrap: anywhere; } h2 { margin: 32px 0 8px; overflow-wrap: anywhere; }
p { margin: 4px 0 12px; color: var(--soft); }
dl { display: flex; flex-wrap: wrap; gap: 12px; margin: 20px 0; }
dl div { padding: 10px 16px; border-radius: 8px; background: var(--fill); }
dt { color: var(--soft); font-size: 13px; } dd { margin: 0; font-size: 24px; font-weight: 600; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; width: 100%; font-size: 14px; }
th, td { padding: 5px 10px; text-align: left; white-space: nowrap; }
td { border-top: 1px solid var(--line); } th { color: var(--soft); font-weight: 500; }
td:first-child, code, svg { font-family: ui-monospace, monospace; }
td:first-child, code { font-size: 13px; overflow-wrap: anywhere; }
.number { text-align: right; } tr.ours td:last-child { color: var(--ours); font-weight: 600; }
tr.reason td { border: 0; padding: 0 10px 6px 28px; color: var(--note); white-space: normal;
  font-family: inherit; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(320px, 1fr)); gap: 16px; }
figure { margin: 0; padding: 12px; border: 1px solid var(--line); border-radius: 8px; }
figcaption { font-weight: 600; } svg { display: block; margin: 0 auto; max-width: 100%; }
svg path { fill: none; stroke: var(--soft); } svg rect { fill: var(--fill); stroke: var(--line); }
svg text { fill: var(--ink); font-size: 11px; text-anchor: middle; }
svg .detail { fill: var(--soft); } svg .input rect { fill: var(--page); stroke-dasharray: 3 3; }
svg .ours rect { fill: var(--ours-fill); stroke: var(--ours); }
svg .ours text { fill: var(--ours); }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _table(rows: Sequence[Row]) -> Iterator[str]:
    for index, (cells, reason) in enumerate(rows):
        tag = "td" if index else "th"
        yield '<tr class="ours">' if index and cells["kernel"] != "torch" else "<tr>"
        for heading, cell in cells.items():
            style = ' class="number"' if heading in NUMERIC else ""
            yield f"<{tag}{style}>{_text(cell)}</{tag}>"
        yield "</tr>\n"
        if reason:
            yield f'<tr class="reason"><td colspan="{len(cells)}">{_text(reason)}</td></tr>\n'


def _list(heading: str, notes: Sequence[tuple[str, str]]) -> str:
    items = (f"<li><code>{_text(where)}</code>: {_text(reason)}</li>" for where, reason in notes)
    return f"<h2>{heading}</h2><ul>{''.join(items)}</ul>"


def _block(block: Block | None) -> str:
    if block is None or not block.before:
        return ""
    figures = ""
    for stage, boxes in (("Before", block.before), ("After", block.after)):
        drawing = draw(boxes[:_MOST_BOXES], f"{stage} the passes")
        figures += f"<figure><figcaption>{stage}</figcaption>{drawing}</figure>"
    omitted = max(len(block.before), len(block.after)) - _MOST_BOXES
    cut = f" So are the last {omitted} steps." if omitted > 0 else ""
    return (
        f"<h2>The graph of {_text(block.name) or 'the model'}</h2><p>Green steps run on fxlathe's "
        f"kernels. Views, casts and work on weights alone are left out.{cut}</p>"
        f'<div class="pair">{figures}</div>'
    )


def render(
    model: str,
    setting: str,
    totals: Sequence[tuple[str, str]],
    rows: Sequence[Row],
    notes: Mapping[str, Sequence[tuple[str, str]]],
    block: Block | None,
) -> str:
    cards = "".join(f"<div><dt>{_text(k)}</dt><dd>{_text(v)}</dd></div>" for k, v in totals)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(model)} - fxlathe explain</title><style>{_STYLE}</style></head>
<body><h1>{_text(model)}</h1><p>{_text(setting)}</p><dl>{cards}</dl>
<h2>Layers</h2><div class="scroll"><table>{"".join(_table(rows))}</table></div>
{"".join(map(_list, notes, notes.values()))}
{_block(block)}
</body></html>"""
