"""The base class of the convolution algorithms, and the partitioning of a layer into tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.convolution.amx import SPLIT_INT16
from feedframe.ops.convolution.epilogue import Epilogue, PackedParameters
from feedframe.ops.convolution.feature_map import Border, FeatureMap
from feedframe.ops.convolution.task_scheduler import Task
from feedframe.ops.runtime.memory import allocate_aligned_zeros

CACHED_WEIGHT_BYTES = 2 << 20
"""Weights up to this size stay in cache from one image to the next."""
_MIN_THREAD_OUTPUTS = 48


def split_evenly(count: int, part_count: int) -> list[tuple[int, int]]:
    """Split `range(count)` into at most `part_count` ranges, as (start, stop) pairs."""
    part_count = max(1, min(part_count, count))
    return list(pairwise(count * part // part_count for part in range(part_count + 1)))


def split_into_panels(kernels: NDArray[np.float32], width: int, depth: int) -> NDArray[np.float32]:
    """Rearrange (filters, channels, height, width) as (panels, taps, depth, panel width), zero-padded."""
    filter_count, channel_count, *window = kernels.shape
    padded = np.zeros((filter_count + -filter_count % width, depth, *window), np.float32)
    padded[:filter_count, :channel_count] = kernels
    return padded.reshape(len(padded) // width, width, depth, -1).transpose(0, 3, 2, 1)


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution. Pairs are (y, x)."""

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    def compute_output_length(self, length: int, axis: int) -> int:
        extent = self.dilation[axis] * (self.size[axis] - 1) + 1
        return (length + 2 * self.padding[axis] - extent) // self.stride[axis] + 1

    def compute_tap_offsets(self, row_stride: int, pixel_stride: int) -> NDArray[np.int64]:
        """Return the (height, width) offsets of the taps (kernel positions), relative to the output's input pixel."""
        ys, xs = (np.arange(self.size[axis]) * self.dilation[axis] - self.padding[axis] for axis in (0, 1))
        return np.asarray(ys[:, None] * row_stride + xs * pixel_stride, np.int64)


class TaskPartition(NamedTuple):
    """One task's part of a layer: a range of outputs (tiles, rows or pixels) and a range of weight panels."""

    start_index: int
    end_index: int
    start_panel: int
    end_panel: int


class PackedConvolution(ABC):
    """A convolution with packed `weights` of shape (panels, ..., panel width), in float32 or, with `scales`, int16."""

    input_dtype: type = np.float32
    needs_vectors = True
    """Whether the source's channels must be padded to whole vectors."""

    def __init__(
        self, weights: NDArray[Any], channel_count: int, window: Window, epilogue: Epilogue, scales: Any
    ) -> None:
        self.weights, self.channel_count, self.window, self.epilogue = weights, channel_count, window, epilogue
        constants = allocate_aligned_zeros((2, len(weights), weights.shape[-1]))
        constants[0] = scales
        constants[1].flat[: len(epilogue.biases)] = epilogue.biases
        self.border = Border(max(window.padding), max(window.padding))
        layout = weights.shape[-1], weights.dtype != np.float32, weights.dtype == SPLIT_INT16
        vectors = constants[0], constants[1]
        self.parameters = PackedParameters(weights, *layout, *vectors, float(epilogue.slope), epilogue.is_pooled)

    def _count_outputs(self, source: FeatureMap, target: FeatureMap) -> int:
        return target.grid.image_count * target.grid.height * target.grid.width

    @abstractmethod
    def _create_task(self, source: FeatureMap, target: FeatureMap, partition: TaskPartition) -> Task: ...

    def compute_output_shape(self, source: FeatureMap) -> tuple[int, int, int, int]:
        height, width = map(self.window.compute_output_length, source.values.shape[1:3], (0, 1), strict=True)
        pool_size = 2 if self.epilogue.is_pooled else 1
        if min(height, width) < 1 or height % pool_size or width % pool_size:
            raise ValueError(
                f"invalid convolution output size {height} x {width} with is_pooled={self.epilogue.is_pooled}"
            )
        return source.grid.image_count, height // pool_size, width // pool_size, len(self.epilogue.biases)

    def create_tasks(self, source: FeatureMap, target: FeatureMap, thread_count: int = 1) -> list[Task]:
        shape = (*source.values.shape[:3], self.channel_count)
        source.validate_layout(shape, self.border, is_padded=self.needs_vectors, dtype=self.input_dtype)
        target.validate_layout(self.compute_output_shape(source))
        count = self._count_outputs(source, target)
        # Splitting by panel reduces the weights that each thread loads, but repeats the input preparation.
        splits_weights = self.weights.nbytes > CACHED_WEIGHT_BYTES and count < thread_count * _MIN_THREAD_OUTPUTS
        panel_part_count = min(thread_count, len(self.weights)) if splits_weights else 1
        output_ranges = split_evenly(count, thread_count // panel_part_count)
        partitions = product(output_ranges, split_evenly(len(self.weights), panel_part_count))
        return [self._create_task(source, target, TaskPartition(*outputs, *panels)) for outputs, panels in partitions]
