"""Renders an answer's Markdown for the playground."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

from remask_client.values import read_short_text

_LONGEST = 2**18  # characters
# CommonMark would read emphasis into 2*3*4, a**2 + b**2 and __init__, and drop their signs.
_CODE_IN_PROSE = re.compile(r"(?<=[\w)\]])\*{1,2}(?=[\w(\[])|__[a-z][a-z_]{0,30}__", re.ASCII)


def _keep_code_in_prose(state: StateInline, silent: bool) -> bool:
    if silent or not (match := _CODE_IN_PROSE.match(state.src, state.pos, state.posMax)):
        return False
    state.pending, state.pos = state.pending + match[0], match.end()
    return True


# HTML stays text, and an image stays a link, so an answer can't make the browser fetch anything.
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
_MARKDOWN.inline.ruler.before("emphasis", "code_in_prose", _keep_code_in_prose)


def render_markdown(text: Any) -> str:
    tokens = _MARKDOWN.parse(read_short_text("the text", text, _LONGEST))
    for token in tokens:  # the page's security policy forbids a table cell's own style
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")
    return _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
