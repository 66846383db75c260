"""The parts that every HTML page shares. A page has no scripts or external resources."""

from xml.etree.ElementTree import Element, tostring

from feedframe.detector.evaluation.html.markup import Child, build_element
from feedframe.detector.evaluation.html.stylesheet import STYLE
from feedframe.ops.io.files import StrPath, write_atomically
from feedframe.ops.io.overwrite_protection import reject_unrecognized_file

_SIGNATURE = b'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Feedframe">'
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def check_page_target(path: StrPath) -> None:
    reject_unrecognized_file(path, "a report", _SIGNATURE)


def write_page(path: StrPath, page: str) -> None:
    with write_atomically(path) as file:
        file.write(page.encode(errors="replace"))


def format_page(title: str, body: list[Element]) -> str:
    body = [build_element("h1", title), *body]
    head = [
        build_element("meta", charset="utf-8"),
        build_element("meta", name="generator", content="Feedframe"),
        build_element("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        build_element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        build_element("title", title),
        build_element("style", STYLE),
    ]
    page = build_element("html", build_element("head", *head), build_element("body", *body), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"


def render_section(title: str, *explanation: Child) -> list[Element]:
    return [build_element("h2", title), build_element("p", *explanation)]


def render_tiles(style: str, tiles: list[Element]) -> Element:
    return build_element("div", *tiles, class_=f"tiles {style}")
