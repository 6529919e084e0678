"""Renders an answer for the page. Markup in it stays text, and no image is loaded."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

MAX_CHARACTERS = 200_000
# CommonMark would take these for emphasis: the operators of x**2 + y**2 and of a*b*c, and __init__.
OPERATOR = re.compile(r"(?<=[A-Za-z0-9)\]])\*{1,2}(?=[A-Za-z0-9(])|__+")


def _operator(state: StateInline, silent: bool) -> bool:
    if not (found := OPERATOR.match(state.src, state.pos, state.posMax)):
        return False
    state.pending += "" if silent else found[0]
    state.pos = found.end()
    return True


_parser = MarkdownIt("js-default", {"breaks": True}).disable("image")
_parser.inline.ruler.before("emphasis", "operator", _operator)


def rendered(text: str) -> str:
    tokens = _parser.parse(text)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # the page's policy allows no inline styles
            token.attrs["align"] = str(style).removeprefix("text-align:")
    html: str = _parser.renderer.render(tokens, _parser.options, {})
    return html
