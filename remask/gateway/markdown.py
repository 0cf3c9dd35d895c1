"""Renders an answer's Markdown for the playground."""

from typing import Any

from markdown_it import MarkdownIt

from remask_client.values import read_short_text

_LONGEST = 2**18  # characters

# HTML stays text, and an image stays a link, so an answer can't make the browser fetch anything.
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


def render_markdown(text: Any) -> str:
    tokens = _MARKDOWN.parse(read_short_text("the text", text, _LONGEST))
    for token in tokens:  # the page's security policy forbids a table cell's own style
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).removeprefix("text-align:")
    return _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
