"""The activations of one group of images, and the schedules that are bound to them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.backends.cpu_program import CpuProgram, ProgramStep
from feedframe.detector.network.graph import INPUT
from feedframe.ops.convolution.feature_map import Border, FeatureMap
from feedframe.ops.convolution.parameterless_layers import create_load_tasks
from feedframe.ops.convolution.task_scheduler import Schedule, Task
from feedframe.ops.runtime.thread_pool import ThreadPool

Stages = list[list[Task]]


class _BoundSchedule(NamedTuple):
    schedule: Schedule
    relocators: list[Callable[[NDArray[Any]], None]]
    """The functions that set the addresses of the images, of `objectness_floor` and of each head."""


class Workspace:
    """The feature maps for running a program. Not thread-safe."""

    def __init__(self, program: CpuProgram, group_size: int) -> None:
        self._program = program
        self._maps = _allocate_maps(program, group_size)
        self._schedules: dict[tuple[int, bool, int], _BoundSchedule] = {}
        self._initial_stages: dict[tuple[int, int], Stages] = {}

    def run(
        self, images: NDArray[np.uint8], heads: list[NDArray[np.float32]], floor: float, thread_pool: ThreadPool | None
    ) -> None:
        """`images` are NHWC. `heads` are contiguous NHWC, with their channels padded to the vector width."""
        expected = [(len(images), *self._maps[head].storage.shape[1:]) for head in self._program.heads]
        has_valid_heads = [head.shape for head in heads] == expected and all(head.flags.c_contiguous for head in heads)
        channel_count, height, width = self._program.network.input
        if not has_valid_heads or images.shape[1:] != (height, width, channel_count) or images.dtype != np.uint8:
            raise ValueError(f"images of shape {images.shape} or their head buffers do not match the network")
        is_planar = not images.flags.c_contiguous and images.transpose(0, 3, 1, 2).flags.c_contiguous
        images = images if is_planar else np.ascontiguousarray(images)
        key = len(images), is_planar, thread_pool.thread_count if thread_pool else 1
        if key not in self._schedules:
            self._schedules[key] = self._build_schedule(*key)
        schedule, relocators = self._schedules[key]
        buffers: list[NDArray[Any]] = [images, np.full(1, floor, np.float32), *heads]
        for relocate, buffer in zip(relocators, buffers, strict=True):
            relocate(buffer)
        schedule.run(thread_pool)

    def build_stages(self, images: NDArray[np.uint8], thread_count: int) -> list[tuple[int, list[Task]]]:
        """Return the stages in execution order, each with its step's index, or -1 for loading an image."""
        steps, split_index = self._program.steps, self._program.first_deferred_step
        stages: list[tuple[int, list[Task]]] = []
        for index, image in enumerate(images):
            key = index, thread_count
            if key not in self._initial_stages:
                self._initial_stages[key] = self._bind_steps(steps[:split_index], index, index + 1, thread_count)
            load_tasks = create_load_tasks(image, self._get_view(INPUT, index, index + 1), thread_count)
            stages += enumerate([load_tasks, *self._initial_stages[key]], -1)
        return [*stages, *enumerate(self._bind_steps(steps[split_index:], 0, len(images), thread_count), split_index)]

    def _build_schedule(self, image_count: int, is_planar: bool, thread_count: int) -> _BoundSchedule:
        channel_count, height, width = self._program.network.input
        # A placeholder for addresses and strides, which is never accessed.
        if is_planar:
            images = np.empty((image_count, channel_count, height, width), np.uint8).transpose(0, 2, 3, 1)
        else:
            images = np.empty((image_count, height, width, channel_count), np.uint8)
        schedule = Schedule([tasks for _, tasks in self.build_stages(images, thread_count)])
        heads = [self._maps[head].storage for head in self._program.heads]
        placeholders: list[NDArray[Any]] = [images, self._program.objectness_floor, *heads]
        return _BoundSchedule(schedule, list(map(schedule.create_relocator, placeholders)))

    def _get_view(self, index: int, first_image: int, end_image: int) -> FeatureMap:
        owner, first_channel = self._program.get_buffer_alias(index)
        feature_map = self._maps[owner]
        if feature_map.grid.image_count > 1:
            feature_map = feature_map[first_image:end_image]
        if owner == index:
            return feature_map
        return feature_map.view_channels(first_channel, self._program.network.get_output_shape(index).channels)

    def _bind_steps(self, steps: list[ProgramStep], first_image: int, end_image: int, thread_count: int) -> Stages:
        stages = []
        for step in steps:
            maps = [self._get_view(index, first_image, end_image) for index in (*step.sources, step.target)]
            stages.append(step.create_tasks(*maps, thread_count=thread_count))
        return stages


def _allocate_maps(program: CpuProgram, group_size: int) -> dict[int, FeatureMap]:
    """Allocate a map for each layer that is not an alias. Maps of equal shape with disjoint lifetimes share memory."""
    borders: defaultdict[int, Border] = defaultdict(Border)
    first_use, last_use = {INPUT: -1}, {INPUT: -1}
    for position, step in enumerate(program.steps):
        source, *_, target = owners = [program.get_buffer_alias(index)[0] for index in (*step.sources, step.target)]
        first_use.setdefault(target, position)
        last_use |= dict.fromkeys(owners, position)
        if step.convolution:
            borders[source] = Border(*map(max, borders[source], step.convolution.border, strict=True))

    maps: dict[int, FeatureMap] = {}
    lifetime_ends: dict[FeatureMap, int] = {}
    for index, position in first_use.items():
        channel_count, height, width = program.network.get_output_shape(index)
        is_grouped = last_use[index] >= program.first_deferred_step or index in program.heads
        shape = (group_size if is_grouped else 1, height, width, channel_count)
        if index == INPUT or index in program.heads:
            layout = _get_input_layout(program) if index == INPUT else {}
            maps[index] = FeatureMap.zeros(shape, borders[index], **layout)
            continue
        # The initial steps run again for the next image, so a map that outlives them cannot reuse an earlier one.
        outlives_initial_steps = is_grouped and position < program.first_deferred_step
        free = (buffer for buffer, end in lifetime_ends.items() if end < position)
        matching = (buffer for buffer in free if (buffer.values.shape, buffer.border) == (shape, borders[index]))
        reused = None if outlives_initial_steps else next(matching, None)
        maps[index] = reused or FeatureMap.zeros(shape, borders[index])
        lifetime_ends[maps[index]] = last_use[index]
    return maps


def _get_input_layout(program: CpuProgram) -> dict[str, Any]:
    consumers = [step.convolution for step in program.steps if INPUT in step.sources]
    consumer = consumers[0] if len(consumers) == 1 else None
    return {"is_unpadded": not consumer.needs_vectors, "dtype": consumer.input_dtype} if consumer else {}
