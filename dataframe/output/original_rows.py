"""Prepares a frame's rows for tar shards or Parquet, with each image as the bytes of its original file."""

import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.execution.executor import iterate_rows
from feedframe.dataframe.formats.shard_metadata import KeypointPairs, ShardMetadata
from feedframe.dataframe.formats.tar_fields import encode_compressed_array
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import LABEL_COLUMNS, Plan
from feedframe.dataframe.plan.node import FileReadNode, Node, NodeKind, SchedulingHints, collect_dependencies
from feedframe.dataframe.steps.images.read import read_image
from feedframe.dataframe.steps.images.url_fetch import create_forbidden_url_error, format_path
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.dataframe.values.image_policy import ImagePolicy
from feedframe.dataframe.values.row import Row
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES, MAX_FILE_BYTES, ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import read_bytes
from feedframe.ops.io.urls import is_url, redact_url

type ImageSelection = str | Literal[False] | None

_FILE_COLUMN_NAMES = ("image", *(suffix[1:] for suffix in IMAGE_SUFFIXES), "path")
_FILE_HINTS = SchedulingHints(max_chunk_rows=8)


class OriginalRows(NamedTuple):
    plan: Plan
    epoch: int
    file_columns: list[str]
    """The columns whose values are encoded image files."""
    metadata: ShardMetadata

    def iterate_rows(self) -> Generator[Row]:
        """Yield at least one row. A replacement for a failing row would be a permanent duplicate, so there is none."""
        plan, length = self.plan, self.plan.order.length
        if plan.options.on_error == "skip":
            plan = replace(plan, options=replace(plan.options, on_error="omit"))
        with closing(iterate_rows(plan, self.epoch, range(length))) as rows:
            if (first_row := next(rows, None)) is None:
                raise InputError(f"there is no row to write, because all {length} rows failed with on_error='skip'")
            yield first_row
            yield from rows


def prepare_rows(frame: FrameBase, image: ImageSelection, operation: str) -> OriginalRows:
    """Validate `frame`, and replace its image columns with their files."""
    epoch = frame.next_epoch
    if frame.plan.is_batched:
        raise InputError(f"{operation} requires unbatched rows: call it before batch")
    if not frame.plan.order.length:
        raise InputError(f"{operation} requires at least one row, but the frame is empty")
    _reject_modified_images(frame.plan, operation)
    image = _find_image_column(frame.plan, epoch) if image is None else image
    if image and not isinstance(frame.plan.get_column(image).node, FileReadNode):
        if image != "image" and "image" in frame.plan.columns:
            raise InputError(f"{operation} stores the files of {image!r} as 'image'; rename or drop that column first")
        frame, image = read_image(frame, image), "image"
    plan = frame.plan
    image_column = plan.columns[image] if image else None
    metadata = _create_metadata(plan, image or None, _get_exif(plan, image_column, epoch), operation)
    read_nodes = {name: node for name, column in plan.columns.items() if isinstance(node := column.node, FileReadNode)}
    source_nodes = set(collect_dependencies(node.inputs[0] for node in read_nodes.values()))
    columns = {}
    for name, column in plan.columns.items():
        node = column.node
        if name in read_nodes:
            node = _create_file_node(read_nodes[name], name == image, metadata.exif, operation)
        elif name in metadata.compressed_columns:
            node = Node(NodeKind.COMPUTE, operation, _compress_arrays, (node,), hints=_FILE_HINTS)
        elif node in source_nodes:
            if isinstance(_compute_first_value(plan, node, epoch), bytes):  # It would duplicate the image.
                continue
            node = Node(NodeKind.COMPUTE, operation, _redact_urls, (node,))
        columns[name] = Column(node, classes=column.classes)
    return OriginalRows(replace(plan, columns=columns), epoch, list(read_nodes), metadata)


def _compute_first_value(plan: Plan, node: Node, epoch: int) -> Any:
    (row,) = iterate_rows(replace(plan, columns={"value": Column(node)}), epoch, range(1))
    return row["value"]


def _reject_modified_images(plan: Plan, operation: str) -> None:
    for name, column in plan.columns.items():
        is_modified = column.latest_sizes is not None and not isinstance(column.node, FileReadNode)
        if is_modified or column.mask_stride != 1 or (column.role == "boxes" and column.box_polygons):
            raise InputError(
                f"{operation} writes the original image files, but a step has changed or produced {name!r}: "
                "call it before the image steps and cache, and call read_image after concat"
            )


def _find_image_column(plan: Plan, epoch: int) -> str | None:
    annotated_names = [column.image_column for column in plan.columns.values() if column.image_column]
    read_names = [name for name, column in plan.columns.items() if column.is_image]
    for name in (*annotated_names, *read_names, *_FILE_COLUMN_NAMES):
        if name in read_names:
            return name
        column = plan.columns.get(name)
        if column and isinstance(_compute_first_value(plan, column.node, epoch), str | bytes | os.PathLike):
            return name
    return None


def _get_exif(plan: Plan, image: Column | None, epoch: int) -> Literal["apply", "ignore"]:
    if image is None or image.declarations is None:
        return "apply"
    policy: ImagePolicy = _compute_first_value(plan, image.declarations, epoch).policy
    return "ignore" if policy.get_exif() == "ignore" else "apply"


def _create_metadata(plan: Plan, image: str | None, exif: Literal["apply", "ignore"], operation: str) -> ShardMetadata:
    classes = plan.get_classes(*LABEL_COLUMNS)
    metadata = ShardMetadata(classes=None if classes is None else list(classes), image=image, exif=exif)
    for name, column in plan.columns.items():
        if column.role == "views":
            raise InputError(f"{operation} cannot write the views in {name!r}; call it before multi_view, or drop them")
        if column.role in ("plain", "not-an-image") or isinstance(column.node, FileReadNode):
            continue
        if image is None or column.image_column != image:
            raise InputError(
                f"{operation} stores the annotations of one image file, but {name!r} annotates "
                f"{column.image_column!r}; pass that column as image= if it holds files, or drop {name!r}"
            )
        metadata.roles[name] = column.role
        if column.role == "keypoints":
            metadata.keypoint_pairs[name] = KeypointPairs(column.flip_pairs, column.skeleton, column.keypoint_names)
    return metadata


def _compress_arrays(chunk: Chunk, values: Values) -> Values:
    return list(map(encode_compressed_array, to_rows(values)))


def _redact_urls(chunk: Chunk, values: Values) -> Values:
    return [redact_url(value) if isinstance(value, str) else value for value in to_rows(values)]


def _create_file_node(read_node: FileReadNode, is_annotated: bool, exif: str, operation: str) -> Node:
    """Return a node of the files that `read_node` would decode. Their headers are validated."""

    def read_file(row: int, value: Any, declaration: Any) -> bytes:
        source = value if read_node.pattern is None else format_path(operation, row, read_node.pattern, value)
        if is_url(source):
            raise create_forbidden_url_error("read_image", row, source)
        if not isinstance(source, str | bytes | os.PathLike):
            raise RowError(operation, row, f"{source!r:.60} is not a path or bytes; pass another column as image=")
        content = source if isinstance(source, bytes) else read_bytes(source, MAX_FILE_BYTES)
        name = getattr(source, "url", "image bytes") if isinstance(source, bytes) else os.fspath(source)
        file = ImageFile(content, f" ({operation}, row {row})", name=name)
        if is_annotated:
            has_orientation = file.orientation != 1
            if declaration is not None:
                declaration.policy.orient_and_validate(file, declaration.declared_size)
            if has_orientation and (file.orientation == 1) != (exif == "ignore"):
                raise file.create_error(
                    f"a file stores one EXIF convention, here {exif!r}, but this image follows the other one. "
                    "Pass the same exif= for all images, or write them separately"
                )
        return bytes(content)

    def read_files(chunk: Chunk, values: Values, declarations: Any = None) -> Values:
        declarations = [None] * len(chunk) if declarations is None else declarations
        return list(map(read_file, chunk.rows.tolist(), to_rows(values), declarations, strict=True))

    return Node(NodeKind.COMPUTE, operation, read_files, read_node.inputs, hints=_FILE_HINTS)
