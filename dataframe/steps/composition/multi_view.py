"""The `multi_view` step, which derives several augmented views from each image."""

from typing import Any

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node, NodeKind
from feedframe.dataframe.plan.step_recording import row_step
from feedframe.dataframe.steps.composition.branches import Branch, build_branch_plans
from feedframe.dataframe.steps.images.parameters import require_output_name
from feedframe.dataframe.steps.images.transform_nodes import get_image_column
from feedframe.dataframe.values.column_values import Values, as_recipe
from feedframe.dataframe.values.views import Views
from feedframe.ops.errors import InputError


@row_step
def multi_view[Frame: FrameBase](self: Frame, column: str, *branches: Branch[Frame], into: str | None = None) -> Frame:
    """Run every branch on each image, and list the results, as for multi-crop or contrastive training.

    The views share the decoded file, and each has its own random parameters, also if a branch is repeated. A row's
    value is a list of HWC images. A batch's value is a list with one tensor of images per branch.

    Args:
        column: The image column.
        *branches: Functions from frame to frame that transform `column`. Their changes to other columns are discarded.
        into: A new column for the views, in which case the annotations remain bound to `column`. By default, the views
            replace `column`.

    Returns:
        A new frame with the column of views.

    Raises:
        InputError: If `column` is not an image column, the views would replace an annotated image, or a branch
            changes the rows or writes its result to another column.

    Example:
        >>> def crop(frame):
        ...     return frame.random_resized_crop("image", 224).random_flip("image")
        >>> first, second = frame.multi_view("image", crop, crop).batch(8)[0]["image"]
    """
    image = get_image_column(self.plan, "multi_view", column)
    name = column if into is None else require_output_name(into)
    if annotations := list(self.plan.get_annotation_columns(name)):
        raise InputError(
            f"multi_view would replace {name!r}, to which {annotations} are bound; drop them, or pass another into="
        )
    plan, results = build_branch_plans(self, "multi_view", branches)
    views = [_get_view(plan, column, index, result) for index, result in enumerate(results)]
    node = Node(NodeKind.RECIPE_TRANSFORM, "multi_view", _create_views, tuple(view.node for view in views))
    origin = image.transformed_from or next(filter(None, (view.transformed_from for view in views)), None)
    if name != column and any(view.sizes is not plan.columns[column].sizes for view in views):
        origin = origin or column
    is_normalized = any(view.is_normalized for view in views)
    scaling = views[0].scaling if len({view.scaling for view in views}) == 1 else None
    output = Column(node, "views", is_normalized=is_normalized, scaling=scaling, transformed_from=origin)
    return self.with_plan(plan.with_columns({name: output}))


def _get_view(plan: Plan, column: str, index: int, result: Plan) -> Column:
    view, new_names = result.columns.get(column), [name for name in result.columns if name not in plan.columns]
    if view is None or (new_names and view.node is plan.columns[column].node):
        cause = f"writes to {new_names} instead" if new_names else "drops that column"
        raise InputError(f"branch {index} of multi_view must leave its result in {column!r}, but it {cause}")
    get_image_column(result, "multi_view", column)
    return view


def _create_views(chunk: Chunk, *images: Values) -> Any:
    return Views(tuple(map(as_recipe, images)))
