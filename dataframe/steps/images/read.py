"""The steps that decode images and masks from paths or encoded bytes."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column, with_source_geometry
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import PIXEL_CHUNK_ROWS, FileReadNode, Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.images.bind_annotations import bind_annotation
from feedframe.dataframe.steps.images.parameters import require_mask_fill, require_output_name
from feedframe.dataframe.steps.images.url_fetch import create_fetch_node, create_forbidden_url_error, format_path
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.dataframe.values.image_policy import Exif, ImagePolicy, Size, create_declarations
from feedframe.ops.codecs.image_decoder import ImageFile, load_files
from feedframe.ops.codecs.pixel_formats import Mode, validate_format
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.io.storage import StorageOptions
from feedframe.ops.io.urls import is_url, redact_url
from feedframe.ops.validation import require_choice

_FILE_CHUNK_ROWS = 32


@row_step
def read_image[Frame: FrameBase](
    self: Frame,
    column: str,
    into: str = "image",
    *,
    pattern: str | None = None,
    mode: Mode = "RGB",
    dtype: Any = "uint8",
    exif: Literal["apply", "ignore"] | None = None,
    allow_urls: str | Iterable[str] = (),
    storage_options: StorageOptions | None = None,
) -> Frame:
    """Add a column of HWC images, decoded from files and rotated according to their EXIF orientation.

    RGB uint8 images are decoded lazily, which skips the pixels that later steps would discard.

    Args:
        column: A column of paths or URLs, of encoded files as bytes, or of values for `pattern`.
        into: The output column.
        pattern: A format string that builds the path from the value of `column`.
        mode: "RGB", "RGBA", "L" (gray) or "LA".
        dtype: uint8, uint16 or float32. The file's full scale maps to 255, 65535 or 1. Floating-point files retain
            their values in float32.
        exif: "ignore" returns the pixels as stored, here and in the `read_mask` of this image. The paths of a
            dataset use the `exif` of `from_annotations` instead.
        allow_urls: Prefixes such as "s3://bucket/images" or "https://example.com", under which the URLs in `column`
            are fetched. Those of `from_folder`, and those under the fixed directory of `pattern`, need none.
        storage_options: The endpoint, credentials and limits for URLs. The default is those of `from_folder`.

    Returns:
        A new frame with the image column.

    Raises:
        InputError: If an argument is invalid or `into` is an annotated image. During iteration, if a file cannot be
            decoded or its conversion to `dtype` would saturate, or its URL is not allowed.
        StorageError: During iteration, if a request is denied, or fails after all retries.

    Example:
        >>> frame.read_image("id", pattern="photos/{}.jpg")
    """
    plan = self.plan
    paths, into, dtype = plan.get_column(column), require_output_name(into), validate_format(mode, dtype)
    sources, pattern = _add_fetch("read_image", plan, paths.node, pattern, allow_urls, storage_options)
    open_files = _create_file_opener("read_image", column, pattern, ImagePolicy.orient_and_validate)
    declarations = _create_declarations_node(paths, exif)
    inputs = (sources, *filter(None, [declarations]))
    if into != column and (annotations := list(plan.get_annotation_columns(into))):
        raise InputError(f"read_image would replace {into!r}, which {annotations} annotate; pass into=")
    is_lazy = (mode, dtype) == ("RGB", "uint8")

    def read_files(chunk: Chunk, *values: Values) -> Values:
        files = open_files(chunk, *values)
        return Recipe.from_files(files) if is_lazy else [file.decode_as(mode, dtype) for file in files]

    def get_sizes(chunk: Chunk, images: Any) -> Any:
        return images.sizes if is_lazy else np.array([pixels.shape[:2] for pixels in images], np.int64)

    kind = NodeKind.LAZY_IMAGE_READ if is_lazy else NodeKind.FILE_READ
    hints = SchedulingHints(max_chunk_rows=_FILE_CHUNK_ROWS if is_lazy else PIXEL_CHUNK_ROWS)
    node = FileReadNode(kind, "read_image", read_files, inputs, pattern=pattern, hints=hints)
    image = with_source_geometry(Column(node, declarations=declarations), get_sizes)
    rebound = {name: replace(bound, image_column=into) for name, bound in plan.get_annotation_columns(column).items()}
    return self.with_plan(plan.with_columns({into: image, **rebound}))


@row_step
def read_mask[Frame: FrameBase](
    self: Frame,
    column: str,
    into: str = "mask",
    *,
    image: str | None = "image",
    pattern: str | None = None,
    fill: float | None = None,
    allow_urls: str | Iterable[str] = (),
    storage_options: StorageOptions | None = None,
) -> Frame:
    """Add a column of (H, W) label or depth maps, with the values stored in the files.

    The map is bound to `image` and uses its EXIF convention. Call this before the steps that transform `image`.

    Args:
        column: A column of paths or URLs, of encoded files as bytes, or of values for `pattern`.
        into: The output column.
        image: The image column, or None to leave the map unbound.
        pattern: A format string that builds the path from the value of `column`.
        fill: The padding value. The default is 255, or 0 for a float map.
        allow_urls: As in `read_image`.
        storage_options: As in `read_image`.

    Returns:
        A new frame with the map column.

    Raises:
        InputError: If `image` does not exist or was already transformed. During iteration, if a file cannot be
            decoded.

    Example:
        >>> frame.read_image("path").read_mask("mask_path").random_crop("image", 512)
    """
    paths, target = self.plan.get_column(column), self.plan.columns.get(image or "")
    sources, pattern = _add_fetch("read_mask", self.plan, paths.node, pattern, allow_urls, storage_options)
    open_files = _create_file_opener("read_mask", column, pattern, ImagePolicy.apply_exif_convention)

    def read_files(chunk: Chunk, *values: Values) -> Values:
        return [file.decode_labels() for file in open_files(chunk, *values)]

    declarations = (target.declarations if target else None) or paths.sizes
    inputs = (sources, *filter(None, [declarations]))
    hints = SchedulingHints(max_chunk_rows=PIXEL_CHUNK_ROWS)
    node = FileReadNode(NodeKind.FILE_READ, "read_mask", read_files, inputs, pattern=pattern, hints=hints)
    mask = Column(node, role="label-map", fill=require_mask_fill(fill))
    plan = self.plan.with_columns({require_output_name(into): mask})
    if image is not None and image not in plan.columns:
        raise InputError(f"read_mask needs an image column, but there is no {image!r}; call read_image first")
    return self.with_plan(plan if image is None else bind_annotation(plan, image, into, "label-map"))


def _create_declarations_node(paths: Column, exif: Exif | None) -> Node | None:
    if exif is None:
        return paths.sizes
    require_choice("exif", exif, ("apply", "ignore"))
    if paths.sizes:
        raise InputError(
            "a dataset's boxes depend on its EXIF convention: pass exif= where it is opened. For the other "
            "parts of a concat, call read_image(exif=) before concat"
        )
    return create_policy_node(exif, NodeKind.COMPUTE)


def create_policy_node(exif: Exif, kind: NodeKind) -> Node:
    """Return a node of declarations that have the convention `exif` and no declared size."""
    declaration = create_declarations(np.zeros((1, 2), np.int64), [ImagePolicy(exif)])
    return Node(kind, "declarations", lambda chunk: declaration * len(chunk))


def _add_fetch(
    operation: str,
    plan: Plan,
    paths: Node,
    pattern: str | None,
    allow_urls: str | Iterable[str],
    storage_options: StorageOptions | None,
) -> tuple[Node, str | None]:
    """Return the node whose values are opened as files, and the pattern that remains to be applied to them."""
    if pattern is not None and not (isinstance(pattern, str) and "{" in pattern):
        raise InputError(f"pattern needs a {{}} for the value, as in 'photos/{{}}.jpg', but is {redact_url(pattern)!r}")
    fetch_node = create_fetch_node(operation, plan, paths, pattern, allow_urls, storage_options)
    return (paths, pattern) if fetch_node is None else (fetch_node, None)


def _create_file_opener(
    operation: str, column: str, pattern: str | None, apply_policy: Callable[[ImagePolicy, ImageFile, Size], None]
) -> Callable[..., list[ImageFile]]:
    def open_group(chunk: Chunk, rows: list[int], values: list[Any], declarations: list[Any]) -> list[ImageFile]:
        sources = values
        if pattern is not None:
            sources = [format_path(operation, row, pattern, value) for row, value in zip(rows, values, strict=True)]
        for row, source in zip(rows, sources, strict=True):
            if not isinstance(source, (str, bytes, os.PathLike)):
                raise InputError(f"{operation} needs a path or bytes, but row {row} of {column!r} is {source!r:.60}")
        files, buffers = [], chunk.context.buffers
        loaded_files = load_files(sources, buffers)
        for row, source, loaded_file, declaration in zip(rows, sources, loaded_files, declarations, strict=True):
            name = getattr(source, "url", "image bytes")
            files.append(file := ImageFile(source, f" ({operation}, row {row})", buffers, name, loaded_file))
            if declaration is not None:
                apply_policy(declaration.policy, file, declaration.declared_size)
        return files

    def open_files(chunk: Chunk, values: Values, declared: Any = None) -> list[ImageFile]:
        declarations = [None] * len(chunk) if declared is None else declared
        row_indices, sources = chunk.rows.tolist(), to_rows(values)
        try:
            files: list[ImageFile] = []
            for start in range(0, len(chunk), _FILE_CHUNK_ROWS):
                if chunk.context.file_bytes > chunk.context.max_file_bytes:
                    raise MemoryError(f"the files of one chunk exceed max_file_bytes={chunk.context.max_file_bytes}")
                rows = slice(start, start + _FILE_CHUNK_ROWS)
                files += (group := open_group(chunk, row_indices[rows], list(sources[rows]), declarations[rows]))
                chunk.context.file_bytes += sum(map(attrgetter("byte_count"), group))
            return files
        except InputError:  # Checking only after a failure costs local files nothing.
            if not (urls := [item for item in zip(row_indices, sources, strict=True) if is_url(item[1])]):
                raise
        raise create_forbidden_url_error(operation, *urls[0])  # The original error has the URL's credentials.

    return open_files
