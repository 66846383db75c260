"""The `map` step, which applies a user function to columns."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk, RowError
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import LIGHTWEIGHT_CHUNK_ROWS, Node, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import describe_call, step
from feedframe.dataframe.steps.columns.library_transforms.binding import MapCall, adapt_library_call
from feedframe.dataframe.steps.columns.library_transforms.inspection import find_library
from feedframe.dataframe.steps.columns.user_function import create_call_nodes
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.dataframe.values.pillow_conversion import IMAGE_COLUMN, convert_index_arrays_to_rgb
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names


@step
def map[Frame: FrameBase](
    self: Frame,
    fn: Callable[..., Any],
    *columns: str,
    into: str | Iterable[str] | None = None,
    batched: bool = False,
    random: bool = False,
    keeps_geometry: bool = False,
) -> Frame:
    """Compute columns by calling `fn` with each row's values of `columns`.

    `fn` runs on worker threads. It receives arrays that it may modify, or tensors if the frame is batched. To
    replace an annotated image, also return its boxes, keypoints and masks, or pass `keeps_geometry=True`.

    `fn` may also be a torchvision v2 or Albumentations transform of one image column. It is seeded by the row, its
    result is HWC, and it transforms the image's boxes and masks too.

    Args:
        fn: The function. If `into` names several columns, it returns one value for each.
        *columns: The input columns.
        into: The output columns. The default is the first of `columns`.
        batched: If true, `fn` receives any number of rows (one, if `random` is true), as arrays if they stack and
            otherwise as lists, and returns as many.
        random: If true, `fn` also receives `rng`, a NumPy Generator that depends only on the seed, epoch and row.
        keeps_geometry: Declares that `fn` moves no pixel, so that annotations and `to_source` remain valid.

    Returns:
        A new frame with the computed columns.

    Raises:
        InputError: If `fn` is not callable, if `into` is invalid, or if an annotated image would be replaced
            without its annotations.
        RowError: During iteration, if `fn` raises an exception or returns an invalid result.

    Example:
        >>> frame.map(lambda image: image.mean(), "image", into="brightness")
    """
    plan, rng_key = self.plan, None
    names = normalize_names(columns[:1] if into is None else into)
    if columns and (not names or len(set(names)) < len(names)):
        raise InputError(f"into= must name one or more different columns, but is {into!r}")
    operation, rng_name = describe_call("map", fn), ",".join(str(name) for name in names)
    if columns and (library := find_library(fn)):
        if batched and not plan.is_batched:
            raise InputError(f"a {library} transform is called with one row at a time; remove batched=True")
        call = MapCall(fn, columns, names, random, keeps_geometry)
        fn, columns, names, random, keeps_geometry = adapt_library_call(plan, library, call)
    if random:
        plan, rng_key = plan.with_rng_key(rng_name)
    nodes = create_call_nodes(plan, operation, fn, columns, len(names), batched=batched, rng_key=rng_key)
    output_nodes = dict(zip(names, nodes, strict=True))
    if not keeps_geometry:
        _reject_stale_annotations(plan, names)
    hints = SchedulingHints(max_chunk_rows=LIGHTWEIGHT_CHUNK_ROWS)
    first_input = plan.get_column(columns[0])
    results = {}
    for name, node in output_nodes.items():
        previous = plan.columns.get(name)
        replaced_sizes = previous.latest_sizes if previous else None
        if (name == IMAGE_COLUMN or replaced_sizes) and not plan.is_batched:
            node = Node(
                NodeKind.MAP, operation, lambda _, rows: convert_index_arrays_to_rgb(rows), (node,), hints=hints
            )
        column = Column(node, layout=first_input.layout)
        if previous:
            column = replace(previous, node=node, sizes=None, source_transform=None, box_polygons=None)
            column = replace(column, is_normalized=False, scaling=None, replaced_sizes=replaced_sizes)
            # `fn` may renumber a label. It must also return the labels of objects that it only filters.
            column = column if previous.is_per_object else replace(column, classes=None)
        if previous and previous.is_per_object and not plan.is_batched:
            column = replace(column, node=_create_object_count_check(plan, name, output_nodes))
        template = previous or (first_input if name == names[0] else None)
        if keeps_geometry and template:
            column = _copy_geometry(template, column, template is previous)
        results[name] = column
    return self.with_plan(plan.with_columns(results))


def _reject_stale_annotations(plan: Plan, output_names: tuple[str, ...]) -> None:
    for name in output_names:
        annotations = plan.get_annotation_columns(name)
        geometric = [key for key, column in annotations.items() if column.is_geometric or column.role == "plain"]
        if stale := [key for key in geometric if key not in output_names]:
            raise InputError(
                f"replacing {name!r} would leave {stale} untransformed. Return them too, with into=, "
                "or pass keeps_geometry=True if the geometry is unchanged"
            )


def _copy_geometry(source: Column, target: Column, is_replacement: bool) -> Column:
    def check_sizes(chunk: Chunk, values: Values, sizes: Any) -> Values:
        for row, image, size in zip(chunk.rows.tolist(), to_rows(values), sizes.tolist(), strict=True):
            if np.shape(image)[:2] != tuple(size):
                cause = f"keeps_geometry=True, but an image of {tuple(size)} became {np.shape(image)}"
                raise RowError(target.node.label, row, cause)
        return values

    result = replace(
        target,
        source_transform=source.source_transform,
        transformed_from=source.transformed_from,
        replaced_sizes=source.replaced_sizes,
    )
    if source.sizes and source.is_image:
        node = Node(NodeKind.MAP, target.node.label, check_sizes, (target.node, source.sizes))
        return replace(result, node=node, sizes=source.sizes)
    return replace(result, sizes=source.sizes) if is_replacement else result  # A path keeps its declared size.


def _create_object_count_check(plan: Plan, name: str, output_nodes: dict[str, Node]) -> Node:
    """Return a node that converts column `name` to arrays and checks its object count against a sibling."""
    column, node = plan.columns[name], output_nodes[name]
    annotations = plan.get_annotation_columns(column.image_column) if column.image_column else {}
    siblings = [key for key, sibling in annotations.items() if sibling.is_per_object and key != name]
    # Prefer a sibling that `map` does not replace, because it gives the strictest check.
    reference = min(siblings, key=lambda key: (key in output_nodes, annotations[key].is_geometric), default=name)

    def check_counts(chunk: Chunk, values: Values, reference_values: Values) -> Values:
        rows = to_rows(values)
        for row, value, reference_value in zip(chunk.rows.tolist(), rows, to_rows(reference_values), strict=True):
            counts = [len(item) if isinstance(item, Sized) else "no" for item in (value, reference_value)]
            if counts[0] != counts[1] or "no" in counts:
                cause = (
                    f"{name!r} has {counts[0]} objects, but {reference!r} has {counts[1]}. Return all "
                    "per-object columns together, drop the others first, or store the result under a new name"
                )
                raise RowError(node.label, row, cause)
        if column.role == "boxes":
            return [np.asarray(row, np.float32) if len(row) else np.empty((0, 4), np.float32) for row in rows]
        return [np.asarray(row) for row in rows]

    reference_node = output_nodes.get(reference) or plan.columns[reference].node
    return Node(NodeKind.MAP, node.label, check_counts, (node, reference_node))
