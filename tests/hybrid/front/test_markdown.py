"""What the page makes of an answer."""

import pytest

from hybrid.front.http.markdown import rendered


@pytest.mark.parametrize(
    "text", ["x**2 + y**2", "a*b*c", "(a+b)**2 - f(x)**n", "__init__ and __main__", "2 * 3 * 4"]
)
def test_operators_are_no_emphasis(text):
    assert rendered(text) == f"<p>{text}</p>\n"


def test_markdown_is_rendered_and_markup_is_not():
    assert rendered("**Note:** *so*") == "<p><strong>Note:</strong> <em>so</em></p>\n"
    assert '<td align="right">1</td>' in rendered("| a |\n|--:|\n| 1 |")
    html = rendered("<img src=x onerror=f()> ![a](http://b/c.png) [d](javascript:f())")
    assert "<img" not in html and 'href="javascript' not in html
