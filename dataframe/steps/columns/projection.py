"""The steps that select and rename columns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import step
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names


@step
def select[Frame: FrameBase](self: Frame, *columns: str | Iterable[str]) -> Frame:
    """Select columns, in the specified order. The other columns are never computed.

    Args:
        *columns: Column names, or lists of names.

    Returns:
        A new frame with only `columns`.

    Raises:
        ColumnError: If a column does not exist.
        InputError: If no column remains, or if annotations would remain with only a transformed copy of their
            image.

    Example:
        >>> frame.read_image("path").select("image", "label")
    """
    names = [name for group in columns for name in normalize_names(group)]
    if not names:
        raise InputError("a frame needs at least one column")
    selected = {name: self.plan.get_column(name) for name in names}
    for name, column in selected.items():
        origin = column.transformed_from
        if origin is None or origin in selected:
            continue
        if misaligned := [
            key for key, other in selected.items() if other.image_column == origin and other.is_geometric
        ]:
            raise InputError(
                f"{misaligned} belong to {origin!r} and do not fit {name!r}, which was transformed without them. "
                f"Select {origin!r} too, drop them, or transform {origin!r} itself"
            )
    return self.with_plan(replace(self.plan, columns=selected))


@step
def drop[Frame: FrameBase](self: Frame, *columns: str | Iterable[str]) -> Frame:
    """Remove columns.

    Args:
        *columns: Column names, or lists of names.

    Returns:
        A new frame without `columns`.

    Raises:
        ColumnError: If a column does not exist.
        InputError: If no column remains, or if annotations would remain with only a transformed copy of their
            image.

    Example:
        >>> frame.read_image("path").drop("path")
    """
    dropped = {name: self.plan.get_column(name) for group in columns for name in normalize_names(group)}
    return select(self, [name for name in self.columns if name not in dropped])


@step
def rename[Frame: FrameBase](self: Frame, names: Mapping[str, str] | None = None, /, **more: str) -> Frame:
    """Rename columns. Annotations remain bound to their image.

    Args:
        names: A mapping from old names to new names.
        **more: Further renames, as `old="new"`.

    Returns:
        A new frame with the renamed columns.

    Raises:
        ColumnError: If a column does not exist.
        InputError: If two columns would have the same name.

    Example:
        >>> frame.rename({"image": "pixel_values"})
    """
    if not isinstance(names, Mapping | None):
        raise InputError(f"rename takes a dict, as in rename({{'old': 'new'}}), not {names!r}")
    plan, new_names = self.plan, {**(names or {}), **more}
    for old_name in new_names:
        plan.get_column(old_name)

    def get_new_name(name: str | None) -> str | None:
        return name and new_names.get(name, name)

    columns = {}
    for name, column in plan.columns.items():
        new_name = new_names.get(name, name)
        if new_name in columns:
            raise InputError(f"rename would give two columns the name {new_name!r}; drop one first")
        image_column, origin = get_new_name(column.image_column), get_new_name(column.transformed_from)
        columns[new_name] = replace(column, image_column=image_column, transformed_from=origin)
    return self.with_plan(replace(plan, columns={}).with_columns(columns))
