"""The `DataFrame` class, composed from one mixin per group of operations."""

from collections.abc import Mapping
from typing import Any

from feedframe.dataframe.consumption.execution_methods import ExecutionMixin
from feedframe.dataframe.output import contact_sheet, dataset_export, parquet_export, webdataset_export
from feedframe.dataframe.sources.constructors import SourceMixin
from feedframe.dataframe.sources.detection_dataset import DetectionSourceMixin
from feedframe.dataframe.sources.memory import build_plan_from_columns
from feedframe.dataframe.sources.videos import VideoSourceMixin
from feedframe.dataframe.steps import cache as cache_step
from feedframe.dataframe.steps.batches import BatchStepMixin
from feedframe.dataframe.steps.columns import ColumnStepMixin
from feedframe.dataframe.steps.composition import CompositionStepMixin
from feedframe.dataframe.steps.images import ImageStepMixin
from feedframe.dataframe.steps.rows import RowStepMixin
from feedframe.dataframe.steps.tensors import TensorStepMixin


class DataFrame(
    SourceMixin,
    DetectionSourceMixin,
    VideoSourceMixin,
    RowStepMixin,
    ColumnStepMixin,
    ImageStepMixin,
    CompositionStepMixin,
    TensorStepMixin,
    BatchStepMixin,
    ExecutionMixin,
):
    """A lazy table of named columns.

    Each step returns a new frame and leaves the original unchanged. Values are computed during iteration.
    """

    def __init__(self, columns: Mapping[str, Any], seed: int = 0) -> None:
        """Create a frame from in-memory columns. NumPy arrays are not copied.

        Args:
            columns: Maps each column name to a sequence with one value per row.
            seed: The seed of every random step.

        Raises:
            InputError: If a column is not a sequence, the lengths differ, or `seed` is not a non-negative integer.

        Example:
            >>> frame = DataFrame({"path": paths}).read_image("path").letterbox("image", 416)
            >>> frame.batch(8)[0]["image"].shape
            torch.Size([8, 3, 416, 416])
        """
        self._initialize(build_plan_from_columns(columns, seed, "DataFrame(...)"))

    cache = cache_step.cache
    show = contact_sheet.show
    to_coco = dataset_export.to_coco
    to_parquet = parquet_export.to_parquet
    to_webdataset = webdataset_export.to_webdataset
    to_yolo = dataset_export.to_yolo
