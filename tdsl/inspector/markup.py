"""HTML and SVG, built so that whatever is not an element is escaped."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from typing import Any


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`name` may add classes, as in "div.card". Children may be nested in iterables, or None.

    In the name of an attribute `_` stands for `-`. An attribute that is None is left out.
    """
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    listed = "".join(
        f' {key.replace("_", "-")}="{joined(round(value, 2) if type(value) is float else value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("input", "meta"):
        return Markup(f"<{name}{listed}>")
    return Markup(f"<{name}{listed}>{joined(children)}</{name}>")


def joined(content: Any) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Markup("".join(map(joined, content)))
    return Markup("" if content is None else escape(str(content)))


def svg(width: float, height: float, label: str, *children: Any) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    size = {"width": round(width), "height": round(height), "viewBox": box}
    return tag("svg", children, role="img", aria_label=label, **size)


def figure(title: str, picture: Any, caption: Any = None) -> Markup:
    return tag("figure", tag("h4", title), picture, tag("figcaption", caption))


def framed(*children: Any) -> Markup:
    """With the styles and the script, which apply only inside the frame."""
    style, script = (
        Markup(files(__package__).joinpath(name).read_text("utf-8"))
        for name in ("page.css", "page.js")
    )
    return tag("div.tdsl", tag("style", style), children, tag("script", script))
