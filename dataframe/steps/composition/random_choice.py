"""The steps that run one randomly selected branch on each row."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import NODE_FIELDS, Column, unify_mask_states
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.composition.branch_nodes import ROUTING_HINTS, BranchRouter
from feedframe.dataframe.steps.composition.branches import Branch, build_branch_plans
from feedframe.dataframe.steps.images.annotations.coordinates import create_transformer
from feedframe.dataframe.steps.images.parameters import Schedule, Scheduled, create_schedule, require_number
from feedframe.dataframe.steps.images.transform_nodes import as_image
from feedframe.dataframe.values.column_values import Values
from feedframe.ops.errors import InputError
from feedframe.ops.validation import is_sequence

_MERGED_FIELDS = (*NODE_FIELDS, "mask_sources", "scaling", "transformed_from")
"""The fields of `Column` that may differ between branches."""


@row_step
def one_of[Frame: FrameBase](
    self: Frame, *branches: Branch[Frame], weights: Scheduled[Sequence[float]] | None = None
) -> Frame:
    """Run one randomly selected branch on each row. The other branches do not compute that row.

    Annotations follow their image, and image steps fuse with those before and after the branch.

    Args:
        *branches: Functions from frame to frame, which are called once, here. They must retain the rows, and result
            in the same columns.
        weights: The relative probability of each branch, or a schedule of them by epoch. By default, they are equal.

    Returns:
        A new frame with the columns of the branches.

    Raises:
        InputError: If `weights` is invalid, a branch changes the rows, or the branches disagree on the columns.

    Example:
        >>> frame.one_of(lambda f: f.random_blur("image", p=1), lambda f: f.random_hsv("image"), weights=[1, 3])
    """
    plan, results = build_branch_plans(self, "one_of", branches)
    require_weights = partial(_require_weights, len(results))
    get_weights = create_schedule("weights", [1] * len(results) if weights is None else weights, require_weights)
    subjects = [f"branch {index}" for index in range(len(results))]
    return self.with_plan(_merge_plans(plan, "one_of", dict(zip(subjects, results, strict=True)), get_weights))


@row_step
def random_apply[Frame: FrameBase](self: Frame, branch: Branch[Frame], p: Scheduled[float] = 0.5) -> Frame:
    """Run `branch` on each row with probability `p`, and leave the other rows unchanged.

    Args:
        branch: A function from frame to frame, as in `one_of`. It must retain the rows and the column names.
        p: The probability that the branch applies to a row, or a schedule of it by epoch.

    Returns:
        A new frame with the same columns.

    Raises:
        InputError: If `p` is out of range, or `branch` changes the rows or the set of columns.

    Example:
        >>> frame.random_apply(lambda f: f.resize("image", 64).resize("image", 224), p=0.2)
    """
    plan, (result,) = build_branch_plans(self, "random_apply", [branch])
    get_weights = create_schedule("p", p, lambda name, value: (require_number(name, value, 0, 1), 1 - value))
    return self.with_plan(_merge_plans(plan, "random_apply", {"the branch": result, "its input": plan}, get_weights))


def _require_weights(branch_count: int, name: str, weights: Any) -> list[float]:
    weights = weights.tolist() if hasattr(weights, "tolist") else weights
    if not is_sequence(weights) or len(weights) != branch_count:
        raise InputError(f"{name} must have one number for each of the {branch_count} branches, but is {weights!r:.60}")
    values = [require_number(f"each of {name}", weight) for weight in weights]
    if not any(values):
        raise InputError(f"at least one of {name} must be above 0, but they are {weights!r:.60}")
    return values


def _merge_plans(plan: Plan, operation: str, results: dict[str, Plan], get_weights: Schedule) -> Plan:
    """`results` maps the description of each branch in error messages to its plan."""
    plan, rng_key = plan.with_rng_key(f"{operation}()")

    def select_branches(chunk: Chunk) -> Values:
        thresholds = get_weights(chunk).cumsum(axis=1)
        return np.asarray((chunk.generate_uniform(rng_key, 1) >= thresholds / thresholds[:, -1:]).sum(axis=1))

    plans = list(results.values())

    def require_equal(attribute: str, values: list[Any]) -> None:
        descriptions = dict(zip(results, map(repr, values), strict=True))  # `repr` makes NaN equal to NaN.
        (first_subject, expected), *others = descriptions.items()
        for subject, actual in others:
            if actual != expected:
                raise InputError(
                    f"{operation} needs the same {attribute} in every row, but {first_subject} has {expected:.200} "
                    f"and {subject} has {actual:.200}. Call the step that differs before or after {operation}"
                )

    require_equal("columns", [sorted(result.columns) for result in plans])
    require_equal("classes", [result.classes for result in plans])
    for name in plans[0].columns:
        for field in fields(Column):
            if field.name not in _MERGED_FIELDS:
                values = [getattr(result.columns[name], field.name) for result in plans]
                require_equal(f"{field.name!r} of column {name!r}", values)

    selection = Node(NodeKind.COMPUTE, operation, select_branches, is_random=True, hints=ROUTING_HINTS)
    input_nodes = (getattr(column, field) for column in plan.columns.values() for field in NODE_FIELDS)
    router = BranchRouter(selection, len(plans), filter(None, input_nodes))
    columns = {name: _merge_columns(router, operation, name, plans) for name in plans[0].columns}
    return replace(plan, columns=columns, classes=plans[0].classes, annotations=plans[0].annotations)


def _merge_columns(router: BranchRouter, operation: str, name: str, plans: list[Plan]) -> Column:
    columns = unify_mask_states([plan.columns[name] for plan in plans])
    is_image = any(column.is_image for column in columns)
    if is_image and not all(column.sizes for column in columns):
        columns = list(map(_convert_to_image, columns))
    if any(column.box_polygons for column in columns):
        columns = [_add_state(operation, name, column, plan) for column, plan in zip(columns, plans, strict=True)]
    is_recipe = is_image and any(column.node.is_fusible for column in columns)
    kinds = {
        "node": NodeKind.RECIPE_TRANSFORM if is_recipe else NodeKind.COMPUTE,
        "sizes": NodeKind.IMAGE_SIZE if is_image else NodeKind.COMPUTE,
    }
    merged: dict[str, Any] = {}
    for field in NODE_FIELDS:
        nodes = [getattr(column, field) for column in columns]
        if field == "replaced_sizes" and any(nodes):
            nodes = [column.replaced_sizes or column.sizes or column.node for column in columns]  # Never evaluated.
        merged[field] = router.merge_nodes(nodes, kinds.get(field, NodeKind.COMPUTE)) if all(nodes) else None
    origin = next(filter(None, (column.transformed_from for column in columns)), None)
    scaling = columns[0].scaling if len({column.scaling for column in columns}) == 1 else None
    return replace(columns[0], **merged, transformed_from=origin, scaling=scaling)


def _convert_to_image(column: Column) -> Column:
    """Like `as_image`, but an image that `map` replaced has no source transform, since its geometry is unknown."""
    image = as_image(column)
    return replace(image, source_transform=column.source_transform) if column.replaced_sizes else image


def _add_state(operation: str, name: str, column: Column, plan: Plan) -> Column:
    """Give an annotation that its branch did not transform the state and the dtype of one that another branch did."""
    image = plan.columns.get(column.image_column or "")
    if column.box_polygons or image is None:
        return column
    sizes, transformer = as_image(image).sizes, create_transformer(name, column)
    assert sizes
    state = transformer.get_state_node(sizes, operation)
    return replace(transformer.column, node=transformer.create_values_node(state, sizes, operation), box_polygons=state)
