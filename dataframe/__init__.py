"""A lazy, column-based dataframe that reads, augments and batches images."""

from feedframe.dataframe.execution.context import RowError
from feedframe.dataframe.frame import DataFrame
from feedframe.dataframe.output.schema import ColumnSchema
from feedframe.dataframe.output.torchvision_targets import to_targets
from feedframe.dataframe.plan.logical_plan import ColumnError
from feedframe.dataframe.values.source_transform import to_source

__all__ = ["ColumnError", "ColumnSchema", "DataFrame", "RowError", "to_source", "to_targets"]
