"""Selects the adapter of a library transform, and the columns that it reads and replaces."""

from collections.abc import Callable
from typing import Any, NamedTuple

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.steps.columns.library_transforms.inspection import (
    Effect,
    Library,
    collect_leaves,
    get_effect,
    is_deterministic,
)
from feedframe.dataframe.steps.columns.library_transforms.row_adapter import SUPPORTED_ROLES
from feedframe.ops.errors import InputError


class MapCall(NamedTuple):
    """The arguments of `map`."""

    function: Callable[..., Any]
    columns: tuple[str, ...]
    output_names: tuple[str, ...]
    is_random: bool
    keeps_geometry: bool


def adapt_library_call(plan: Plan, library: Library, call: MapCall) -> MapCall:
    """Return the call of a plain function that is equivalent to `call`, whose function is a transform of `library`."""
    transform = call.function
    names_by_effect = {get_effect(leaf): type(leaf).__name__ for leaf in collect_leaves(transform)}
    if call.keeps_geometry and Effect.GEOMETRIC in names_by_effect:
        name = names_by_effect[Effect.GEOMETRIC]
        raise InputError(f"keeps_geometry=True, but {name} changes annotations; remove keeps_geometry")
    # `keeps_geometry` refers to the column that is replaced, which may be unrelated to the input.
    replaces_other_column = any(name in plan.columns and name not in call.columns for name in call.output_names)
    is_photometric = names_by_effect.keys() <= {Effect.PHOTOMETRIC}
    keeps_geometry = call.keeps_geometry or (is_photometric and not replaces_other_column)
    call = call._replace(is_random=not is_deterministic(transform), keeps_geometry=keeps_geometry)
    image, column = call.columns[0], plan.get_column(call.columns[0])
    if column.role != "plain":
        raise InputError(f"a {library} transform takes an image column, but {image!r} holds {column.role} values")
    if column.image_column and image in call.output_names and not keeps_geometry:
        raise InputError(
            f"the transform could misalign {image!r} with {column.image_column!r}, to which it is bound. "
            "Pass into=, or keeps_geometry=True if it moves no pixel"
        )
    if plan.is_batched:
        return _adapt_batch_call(plan, library, call)
    if len(call.columns) > 1 or len(call.output_names) > 1:
        raise InputError(
            f"map takes one image column with a {library} transform, and at most one name in into=. "
            "The annotations that are bound to the image are included automatically"
        )
    (output,) = call.output_names
    annotations = {} if keeps_geometry or output != image else _select_annotations(plan, image)
    if annotations and Effect.UNKNOWN in names_by_effect:
        raise InputError(
            f"cannot tell whether {names_by_effect[Effect.UNKNOWN]} transforms {list(annotations)} with the image. "
            "If it moves no pixel, pass it to a separate map with keeps_geometry=True; otherwise pass into="
        )
    adapter = _create_row_adapter(library, transform, list(annotations.values()))
    return call._replace(function=adapter, columns=(image, *annotations), output_names=(output, *annotations))


def _select_annotations(plan: Plan, image: str) -> dict[str, Column]:
    """Return the columns that a geometric transform of `image` changes."""
    columns = plan.get_annotation_columns(image)
    for name, column in columns.items():
        if column.role not in SUPPORTED_ROLES or column.mask_stride != 1:
            raise InputError(
                f"a library transform supports only boxes and full-resolution masks, and would leave {name!r} "
                "untransformed. Use the built-in geometric steps, drop that column, or pass into=; or pass "
                "keeps_geometry=True if the transform moves no pixel"
            )
    has_boxes = any(column.role == "boxes" for column in columns.values())
    return {name: column for name, column in columns.items() if has_boxes or column.is_geometric}


def _create_row_adapter(library: Library, transform: Any, columns: list[Column]) -> Callable[..., Any]:
    if library == "albumentations":
        from feedframe.dataframe.steps.columns.library_transforms.albumentations_adapter import AlbumentationsAdapter

        return AlbumentationsAdapter(transform, columns)
    from feedframe.dataframe.steps.columns.library_transforms.torchvision_adapter import TorchvisionRowAdapter

    return TorchvisionRowAdapter(transform, columns)


def _adapt_batch_call(plan: Plan, library: Library, call: MapCall) -> MapCall:
    if library == "albumentations":
        raise InputError("an Albumentations transform takes one image; call map before batch")
    from feedframe.dataframe.steps.columns.library_transforms.torchvision_adapter import TorchvisionBatchAdapter

    if len(call.output_names) != len(call.columns):
        raise InputError(f"the transform returns one value for each of its columns; pass into={list(call.columns)}")
    is_channels_last = plan.get_column(call.columns[0]).layout == "NHWC"
    return call._replace(function=TorchvisionBatchAdapter(call.function, is_channels_last))
