"""Parses XML in any declared encoding, without entity expansion or network access."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lxml import etree

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import read_bytes

type Element = Any
"""An lxml element; lxml ships no type annotations."""

_PARSER_OPTIONS = {"resolve_entities": False, "no_network": True, "remove_comments": True, "remove_pis": True}
_HEADER_BYTES = 1 << 12
_LIBXML_ADVICE = re.compile(r", (use|try|see) (XML_PARSE_HUGE( option)?|xmlCtxt\w+\.)\s*")
"""Matches advice about libxml2 options, which no Feedframe function accepts."""


def read_root_tag(file: Path) -> str | None:
    """Return the root element's tag, even if the rest of `file` is malformed."""
    # XMLPullParser does not recognize UTF-32.
    with suppress(OSError, etree.XMLSyntaxError), file.open("rb") as stream:
        root = etree.fromstring(stream.read(_HEADER_BYTES), etree.XMLParser(recover=True, **_PARSER_OPTIONS))
        return None if root is None else str(root.tag)
    return None


def parse_xml(file: Path, max_bytes: int) -> Element:
    content = read_bytes(file, max_bytes)
    with _translate_syntax_errors(file):
        root = etree.fromstring(content, etree.XMLParser(**_PARSER_OPTIONS))
    _reject_entities(file, root)
    return root


def iterate_xml(file: Path, max_bytes: int, tags: tuple[str, ...]) -> Iterator[Element]:
    """Yield the root's children that have one of `tags`, freeing each subtree afterward."""
    content = read_bytes(file, max_bytes)
    # Unlike fromstring, iterparse does not recognize the byte order mark of UTF-32.
    encoding = "UTF-32" if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else None
    with _translate_syntax_errors(file):
        for _, element in etree.iterparse(io.BytesIO(content), tag=tags, encoding=encoding, **_PARSER_OPTIONS):
            _reject_entities(file, element)
            if element.getparent() is element.getroottree().getroot():
                yield element
                element.clear()


def get_child_text(element: Element | None, tag: str) -> str:
    """Return the stripped text of the first child with `tag`, or "" if there is none."""
    child = None if element is None else next(element.iterchildren(tag), None)
    return "" if child is None else (child.text or "").strip()


@contextmanager
def _translate_syntax_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file}: not readable as XML: {_LIBXML_ADVICE.sub('', error.msg)}") from None


def _reject_entities(file: Path, element: Element) -> None:
    """An unexpanded entity would silently truncate the text that contains it."""
    dtd = element.getroottree().docinfo.internalDTD
    if dtd is not None and (dtd.entities() or list(element.iter(etree.Entity))):
        raise InputError(f"{file}: the file uses an XML entity, and entities are not expanded")
