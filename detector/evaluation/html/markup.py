"""Builds HTML and SVG as an element tree, so that all strings are escaped."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

Child = Element | str


def build_element(name: str, /, *children: Child, **attributes: object) -> Element:
    """In attribute names, a trailing underscore is removed (`class_`), and other underscores become hyphens."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def build_row(cell_tag: str, cells: Iterable[Child]) -> Element:
    return build_element("tr", *(build_element(cell_tag, cell) for cell in cells))


def build_figure(content: Element, *caption: Child) -> Element:
    return build_element("figure", content, build_element("figcaption", *caption))
