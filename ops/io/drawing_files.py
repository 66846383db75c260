"""Saves drawings with a metadata marker that distinguishes them from the user's images."""

import io
import os
from pathlib import Path

from PIL import ExifTags, Image

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath, is_stream, write_atomically

_SOFTWARE = "Feedframe"
# BMP has no metadata, but its file header reserves bytes 6 to 9 for the application that writes it.
_BMP_RESERVED_FIELD, _BMP_MARKER = slice(6, 10), b"FdFr"


def save_drawing(image: Image.Image, path: StrPath, *, quality: int) -> None:
    """Write `image` as JPEG, PNG, WebP or BMP, according to the suffix of `path`."""
    image_format = Image.registered_extensions()[Path(path).suffix.lower()]
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    image.save(buffer := io.BytesIO(), image_format, quality=quality, exif=exif)
    content = buffer.getbuffer()
    if image_format == "BMP":
        content[_BMP_RESERVED_FIELD] = _BMP_MARKER
    with write_atomically(path) as file:
        file.write(content)


def check_drawing_target(path: Path) -> None:
    """Raise InputError if `path` exists and `save_drawing` did not write it.

    Use this for derived paths only. A path that the user specified may always be replaced.
    """
    if os.path.lexists(path) and not is_stream(path) and not _has_marker(path):
        raise InputError(f"{path} exists and is not a Feedframe drawing; remove it, or pass another path to --out")


def _has_marker(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if (header := file.read(_BMP_RESERVED_FIELD.stop)).startswith(b"BM"):
                return header[_BMP_RESERVED_FIELD] == _BMP_MARKER
            with Image.open(file, formats=("JPEG", "PNG", "WEBP")) as image:
                return image.getexif().get(ExifTags.Base.Software) == _SOFTWARE
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        return False
