"""Steps that select, rename and compute columns."""

from feedframe.dataframe.steps.columns import map, projection


class ColumnStepMixin:
    select = projection.select
    drop = projection.drop
    rename = projection.rename
    map = map.map
