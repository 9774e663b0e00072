"""HTML in which every string is text unless `tag` made it, and the page around a report."""

import base64
import html
from collections.abc import Iterable, Sequence

from databundle.analysis.charts import AMBER, BLUE, INK, MUTED, RULE
from databundle.base.terminal import printable


class Html(str):
    """Markup that is safe as it is."""


Content = str | Iterable["Content"] | None

# Were escaping ever to fail, the page could still run nothing and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = (
    f":root {{ --ink: {INK}; --muted: {MUTED}; --rule: {RULE}; --blue: {BLUE}; --amber: {AMBER} }}"
    + """
* { box-sizing: border-box }
body { margin: 0; background: #f4f6f9; color: var(--ink); font: 14px/1.5 Helvetica, Arial, sans-serif }
main { max-width: 1080px; margin: auto; padding: 24px 24px 48px; display: flex; flex-direction: column; gap: 14px }
h1 { margin: 0; font-size: 26px; line-height: 1.25 }
h2 { margin: 0 0 10px; font-size: 15px }
h2.key { margin: 18px 0 0; font-size: 20px }
h1, p, dd, figcaption, .finding { overflow-wrap: anywhere }
p { margin: 0 }
section, .tile { background: white; border: 1px solid var(--rule); border-radius: 8px; padding: 14px 18px }
section { min-width: 0; overflow-x: auto }
img { display: block; width: 100%; max-width: 560px; margin: auto }
pre, .tokens, .piece { font: 12.5px/1.75 ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }
pre span { display: inline-block }
pre { margin: 0 0 12px; padding: 10px 12px; background: #f4f6f9; border-radius: 6px }
pre, .tokens { white-space: pre-wrap; overflow-wrap: anywhere }
.note, figcaption, dt, th, summary, .tile span { color: var(--muted) }
section > .note, summary { margin-top: 8px; font-size: 13px }
summary { cursor: pointer }
.tiles, .columns, .ranking { display: grid; gap: 14px }
.tiles { grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)) }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)) }
.ranking { grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 0 32px; align-items: start }
.tile b { display: block; font-size: 24px; line-height: 1.25 }
.finding { padding: 9px 16px; border: 1px solid #f3d9a8; border-left: 4px solid var(--amber); border-radius: 6px;
  background: #fff9ec }
.finding b { display: block }
.finding.fine { border-color: #bfe3d2; border-left-color: #2a9d78; background: #f0faf5 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-size: 12.5px; font-weight: normal }
th, td { padding: 4px 0 4px 16px; text-align: right; white-space: nowrap }
td { border-top: 1px solid var(--rule) }
th:first-child, td:first-child { padding-left: 0; text-align: left; white-space: normal; overflow-wrap: anywhere }
td:first-child { min-width: 8em; unicode-bidi: isolate }
.ranking td:first-child { width: 45%; min-width: 0 }
.ranking .bar { width: 56px }
.odd { color: #a85a00; font-weight: bold }
.bar { display: inline-block; width: 80px; height: 7px; margin-left: 10px; background: var(--rule); border-radius: 4px }
.bar span { display: block; height: 100%; background: var(--blue); border-radius: 4px }
.piece { padding: 1px 5px; background: #eef2f8; border-radius: 3px; white-space: pre-wrap }
figure { margin: 0; padding: 10px 0; border-top: 1px solid var(--rule) }
figcaption { margin-bottom: 5px; font-size: 13px }
figcaption b { color: var(--ink) }
.tokens span { padding: 2px 0; border-radius: 2px }
.tokens span:nth-of-type(5n+1) { background: #d9e6fd }
.tokens span:nth-of-type(5n+2) { background: #fde7c4 }
.tokens span:nth-of-type(5n+3) { background: #d3f0e0 }
.tokens span:nth-of-type(5n+4) { background: #fadbe4 }
.tokens span:nth-of-type(5n) { background: #e6defa }
.tokens span.special { padding: 2px 4px; background: var(--ink); color: white }
.tokens span.unknown { background: #f6b9b1; color: #8f1d10 }
.tokens span.several { text-decoration: underline dotted; text-underline-offset: 4px }
.tokens i { color: var(--muted) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 3px 20px; margin: 0 }
dd { margin: 0 }
"""
)


def _markup(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else html.escape(printable(content))
    return "".join(map(_markup, content or ()))


def tag(selector: str, *content: Content, **attributes: str) -> Html:
    """An element from "name" or "name.class"."""
    name, *classes = selector.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    opening = name + "".join(f' {key}="{_markup(value)}"' for key, value in attributes.items())
    return Html(f"<{opening}>" if name in ("img", "meta") else f"<{opening}>{_markup(content)}</{name}>")


def section(title: str, *content: Content, note: str = "") -> Html:
    return tag("section", tag("h2", title), content, note and tag("p.note", note))


def table(header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", (tag("th", title) for title in header)), body)


def bar(share: float) -> Html:
    return tag("span.bar", tag("span", style=f"width:{share:.1%}"))


def picture(svg: bytes, description: str) -> Html:
    return tag("img", src="data:image/svg+xml;base64," + base64.b64encode(svg).decode(), alt=description)


def page(title: str, *content: Content) -> bytes:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(_STYLE)),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', tag('main', content)), lang='en')}\n".encode()
