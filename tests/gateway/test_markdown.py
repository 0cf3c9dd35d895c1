"""The playground's Markdown."""

import pytest

from remask.gateway.markdown import render_markdown


@pytest.mark.parametrize(
    "text", ["2*3*4", "a**2 + b**2", "(a+b)*(c+d)*e", "2 * 3 * 4", "call __init__ or __get_item__"]
)
def test_arithmetic_and_names_keep_their_signs(text):
    assert render_markdown(text) == f"<p>{text}</p>\n"


def test_emphasis_still_works_around_them():
    html = "<p><strong>2*3</strong>, <em>so</em> 是<strong>对</strong>的</p>\n"
    assert render_markdown("**2*3**, *so* 是**对**的") == html
