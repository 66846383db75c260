"""Finds image files and decodes them to arrays, applying their EXIF orientation."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile as PillowFile

from feedframe.ops.codecs import jpeg, libjpeg, pixel_formats
from feedframe.ops.codecs.batch_reader import Content, get_bytes_addresses, read_files
from feedframe.ops.codecs.jpeg import HeaderStatus, Window
from feedframe.ops.codecs.pixel_formats import Mode, convert_image
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, RUN_LOCK_FILE, StrPath
from feedframe.ops.runtime.memory import BufferPool

MAX_PIXELS = 1 << 28
"""268 megapixels, or 800 MB decoded. Phone cameras produce up to 200 megapixels."""
MAX_FILE_BYTES = 2048 * MIB
_MAX_OPEN_IMAGE_PIXELS = 1 << 16
"""Larger images are reopened for decoding, because an open WebP file allocates its canvases immediately."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
)

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition that applies each EXIF orientation."""
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_NO_POOL = BufferPool(max_free_bytes=0)


def is_visible_directory(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def find_images(directory: StrPath) -> list[str]:
    """Return the sorted image paths under `directory`, skipping hidden entries and training run directories."""
    image_paths: list[str] = []
    pending: list[tuple[str, tuple[str, ...]]] = [(os.fspath(directory), (os.path.realpath(directory),))]
    while pending:
        parent, ancestors = pending.pop()
        with os.scandir(parent) as listing:
            entries = {entry.name: entry for entry in listing}
        if RUN_LOCK_FILE in entries and len(ancestors) > 1:  # A run's plots are not dataset images.
            continue
        for name, entry in entries.items():
            if not _is_directory(entry):
                if name[0] != "." and name.lower().endswith(IMAGE_SUFFIXES):
                    image_paths.append(entry.path)
            elif is_visible_directory(name):
                resolved_path = os.path.realpath(entry) if entry.is_symlink() else str(Path(ancestors[-1], name))
                if resolved_path not in ancestors:  # Avoid symlink cycles.
                    pending.append((entry.path, (*ancestors, resolved_path)))
    return sorted(image_paths)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop.
        return False


def read_image(source: StrPath | bytes, *, mode: Mode = "RGB", dtype: Any = "uint8") -> NDArray[Any]:
    """Decode an image and apply its EXIF orientation.

    Args:
        source: The path of an image file, or its encoded bytes.
        mode: The output channels: "RGB", "RGBA", "L" (gray) or "LA" (gray and alpha).
        dtype: uint8, uint16 or float32. The file's full scale maps to 255, 65535 or 1. With float32, a
            floating-point file keeps its values.

    Returns:
        A writable (height, width, channels) array.

    Raises:
        InputError: If the file is missing, corrupt or too large, if `mode` or `dtype` is unsupported, or if the
            conversion to `dtype` would saturate.

    Example:
        >>> read_image(b"P5 2 1 255 \\x00\\xff", mode="L").tolist()
        [[[0], [255]]]
    """
    dtype = pixel_formats.validate_format(mode, dtype)
    return np.require(ImageFile(source).decode_as(mode, dtype), requirements="W")


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Orient `image` as `read_image` orients its file. `image` itself is not transposed."""
    image.load()  # A PNG's EXIF may follow its pixels, and loading orients a TIFF.
    exif = image.info.get("exif")
    orientation = jpeg.parse_exif_orientation(exif.removeprefix(b"Exif\0\0")) if isinstance(exif, bytes) else 1
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


type LoadedFile = tuple[Content | OSError, jpeg.Header]


def load_files(sources: Sequence[StrPath | bytes], buffers: BufferPool = _NO_POOL) -> list[LoadedFile]:
    """Read the paths in `sources` and parse all JPEG headers, in one kernel call each."""
    strings = [source for source in sources if isinstance(source, bytes)]
    paths = [source for source in sources if not isinstance(source, bytes)]
    contents, addresses = read_files(paths, MAX_FILE_BYTES, buffers)
    if strings:
        contents, addresses = [*contents, *strings], [*addresses, *get_bytes_addresses(strings).tolist()]
    byte_counts = [0 if isinstance(content, OSError) else len(content) for content in contents]
    files = list(zip(contents, jpeg.read_headers(addresses, byte_counts), strict=True))
    if not (paths and strings):
        return files
    path_files, string_files = iter(files), iter(files[len(paths) :])
    return [next(string_files if isinstance(source, bytes) else path_files) for source in sources]


def decode_files(requests: Sequence[tuple[ImageFile, int, Window | None]]) -> list[NDArray[np.uint8]]:
    """Return `file.decode_pixels(reduction, window)` for each request. One kernel call decodes all JPEG files."""
    streams = {
        index: jpeg.StreamRequest(file.content, header, reduction, None if file.is_transposed else window)
        for index, (file, reduction, window) in enumerate(requests)
        if (header := file.jpeg_header) and header.component_count != 4
    }
    results: dict[int, NDArray[np.uint8] | OSError | None] = {}
    if streams:
        with suppress(MemoryError):  # Pillow then tries each file, and the error names the one that fails.
            results = dict(zip(streams, jpeg.decode_streams([*streams.values()], requests[0][0].buffers), strict=True))
    return [file.finish_decode(results.get(index), reduction) for index, (file, reduction, _) in enumerate(requests)]


class ImageFile:
    """An encoded image. The header is parsed on construction, and the pixels are decoded on demand."""

    def __init__(
        self,
        source: StrPath | bytes,
        context: str = "",
        buffers: BufferPool = _NO_POOL,
        name: str = "image bytes",
        loaded_file: LoadedFile | None = None,
    ) -> None:
        """Error messages start with the path, or with `name` if `source` is bytes, followed by `context`.

        `loaded_file` is the result of `load_files` for `source`, if the caller has it.
        """
        self._name = name if isinstance(source, bytes) else source
        self._context, self.buffers = context, buffers
        self._open_images: list[PillowFile] = []
        self._decoder_orientation = 1
        content, header = loaded_file or load_files([source])[0]
        if isinstance(content, OSError):
            raise self.create_error(content.strerror or content)
        self.jpeg_header = header if header.status == HeaderStatus.VALID else None
        if header.status == HeaderStatus.TRUNCATED:
            raise self.create_error(jpeg.TRUNCATED_MESSAGE)
        self.content = content if self.jpeg_header else bytes(content)
        height, width, orientation = self._read_geometry()
        if height * width > MAX_PIXELS:
            raise self.create_error(f"the size {width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels")
        self._decoded_size = height, width
        self.byte_count = len(content)
        self._set_transposition(orientation)
        self.max_reduction = 8 if self.jpeg_header and min(height, width) >= 64 else 1
        self.orientation = max(orientation, self._decoder_orientation)
        """The EXIF orientation that `size` and the pixels reflect, from 1 (none) to 8."""

    @property
    def has_swapped_axes(self) -> bool:
        return self.orientation in _AXIS_SWAPPING_ORIENTATIONS

    def ignore_orientation(self) -> None:
        """Make `size` and the decoded pixels describe the image as stored, without its EXIF orientation."""
        self._set_transposition({6: 8, 8: 6}.get(self._decoder_orientation, self._decoder_orientation))
        self.orientation = 1

    def _set_transposition(self, orientation: int) -> None:
        height, width = self._decoded_size
        self._orientation, self.is_transposed = orientation, orientation in _TRANSPOSITIONS
        self.size = (width, height) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (height, width)
        self.flipped_axes = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)

    def decode_pixels(self, reduction: int = 1, window: Window | None = None) -> NDArray[np.uint8]:
        """Decode to RGB at 1/`reduction` of the size, rounded up. `reduction` is a power of two.

        If `window` is provided, in full-size pixels, the pixels outside it are undefined.
        """
        return decode_files([(self, reduction, window)])[0]

    def get_plain_jpeg_header(self) -> jpeg.Header | None:
        """Return the header if a `libjpeg.Job` on this file's content gives the result of `decode_pixels`."""
        header = self.jpeg_header
        is_plain = header and header.has_end_marker and header.component_count != 4 and not self.is_transposed
        return header if is_plain and libjpeg.load_library() else None

    def finish_decode(self, result: NDArray[np.uint8] | OSError | None, reduction: int) -> NDArray[np.uint8]:
        """Return the oriented pixels from a result of `jpeg.decode_streams`. If that is None, Pillow decodes."""
        if isinstance(result, OSError):
            raise self.create_error(result)
        try:
            pixels = self._decode_with_pillow(reduction) if result is None else result
        except Exception as error:
            raise self._convert_error(error) from None
        return self._apply_orientation(pixels)

    def decode_as(self, mode: Mode, dtype: str) -> NDArray[Any]:
        """Decode at full size to an HWC array of `mode` and `dtype`."""
        if (mode, dtype) == ("RGB", "uint8"):
            return self.decode_pixels()
        if self.jpeg_header:
            return convert_image(Image.fromarray(self.decode_pixels()), mode, dtype)
        try:
            image = self._open_with_pillow()
            if dtype != "uint8" and pixel_formats.has_high_depth_color(image):
                samples = pixel_formats.decode_high_depth_color(image, self._open_with_pillow())
                return self._apply_orientation(pixel_formats.convert_samples(samples, mode, dtype))
            return self._apply_orientation(convert_image(image, mode, dtype))
        except Exception as error:
            raise self._convert_error(error) from None

    def decode_labels(self) -> NDArray[Any]:
        """Decode the (height, width) palette indices or gray values of a label or depth map, unscaled."""
        try:
            image = self._open_with_pillow()
            ppm_maximum = pixel_formats.get_ppm_maximum(image)
            if pixel_formats.has_high_depth_color(image):
                values: NDArray[Any] = pixel_formats.decode_high_depth_color(image, self._open_with_pillow())
            else:
                values = pixel_formats.get_stored_values(image)
        except Exception as error:
            raise self._convert_error(error) from None
        if values.ndim == 3:
            if values.shape[2] >= 3 and (values[..., :3] != values[..., :1]).any():
                raise self.create_error("a label map must contain class indices, but this file contains colors")
            values = values[..., 0]
        if ppm_maximum:  # Pillow has stretched the samples to the full 8-bit or 16-bit scale.
            full_scale = 0xFF if values.dtype == np.uint8 else 0xFFFF
            values = np.rint(values * (ppm_maximum / full_scale)).astype(values.dtype)
        # torch has few operations on uint16.
        return self._apply_orientation(values.astype(np.int32) if values.dtype == np.uint16 else values)

    def _apply_orientation(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if not self.is_transposed:
            return pixels
        if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):  # Pillow is faster than numpy for RGB.
            return np.asarray(Image.fromarray(pixels).transpose(_TRANSPOSITIONS[self._orientation]))
        pixels = pixels.swapaxes(0, 1) if self._orientation in _AXIS_SWAPPING_ORIENTATIONS else pixels
        return np.ascontiguousarray(np.flip(pixels, tuple(np.flatnonzero(self.flipped_axes).tolist())))

    def _read_geometry(self) -> tuple[int, int, int]:
        if header := self.jpeg_header:
            if header.bit_depth != 8:
                raise self.create_error(f"a {header.bit_depth}-bit JPEG is not supported; only 8-bit JPEG is")
            exif = header.exif_end and self.content[header.exif_start : header.exif_end]
            return header.height, header.width, (exif and jpeg.parse_exif_orientation(exif)) or 1
        try:
            image = self._open_with_pillow()
            if image.format == "EPS":
                raise ValueError("PostScript is not supported, because decoding it executes code")
            # Pillow would decode an entire PNG to search for trailing EXIF data.
            has_no_exif = image.format == "PNG" and b"eXIf" not in self.content
            tag = 1 if has_no_exif else image.getexif().get(ExifTags.Base.Orientation, 1)
            orientation = int(tag) if tag in _TRANSPOSITIONS else 1
            if image.format == "TIFF":  # Pillow orients a TIFF itself.
                self._decoder_orientation, orientation = orientation, 1
        except Exception as error:
            raise self._convert_error(error) from None
        if image.height * image.width <= _MAX_OPEN_IMAGE_PIXELS:
            self._open_images.append(image)
        return image.height, image.width, orientation

    def _open_with_pillow(self) -> PillowFile:
        """Reuse the instance that parsed the header, if any: opening costs as much as decoding a small image."""
        return self._open_images.pop() if self._open_images else Image.open(io.BytesIO(self.content))

    def _decode_with_pillow(self, reduction: int) -> NDArray[np.uint8]:
        with self._open_with_pillow() as image:
            if self.jpeg_header:  # Reduce as libjpeg-turbo does, so that the pixels do not depend on the decoder.
                image.draft(None, (image.width // reduction, image.height // reduction))
            return convert_image(image)

    def _convert_error(self, error: Exception) -> InputError:
        """Convert any exception, since Pillow raises many different types for corrupt files."""
        cause = jpeg.TRUNCATED_MESSAGE if "truncated" in str(error).lower() else f"cannot be decoded: {error}"
        if isinstance(error, InputError):
            cause = str(error)
        elif isinstance(error, UnidentifiedImageError):
            cause = "not an image in a known format, or cut short" if self.content else "the file is empty"
        elif isinstance(error, Image.DecompressionBombError):
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            cause = f"the pixel count exceeds Pillow's limit of {limit:,} (twice PIL.Image.MAX_IMAGE_PIXELS)"
        elif isinstance(error, MemoryError):
            cause = "out of memory while decoding"
        return self.create_error(cause)

    def create_error(self, cause: Any) -> InputError:
        return InputError(f"{os.fspath(self._name)}{self._context}: {cause}")
