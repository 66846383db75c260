"""The worker's side of `options(processes=)`: computes groups of nodes for the row keys that it receives."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from feedframe.dataframe.execution.context import Chunk, ExecutionContext, LoopCursor
from feedframe.dataframe.execution.isolation import isolate_values
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import ChunkLimit, Node
from feedframe.dataframe.plan.planner import build_execution_plan
from feedframe.dataframe.plan.process_partition import NodeGroup
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.state.loop_progress import Skip
from feedframe.dataframe.state.profiler import Profile
from feedframe.dataframe.values.column_values import DeferredImages
from feedframe.ops.runtime.module_globals import ModuleGlobals, assign_module_globals, collect_module_globals
from feedframe.ops.runtime.process_worker import WorkerSession
from feedframe.ops.runtime.torch_modes import TorchModes

_MAX_LOG_RECORD_COUNT = 1024
_DEFAULT_TORCH_MODES = (None, TorchModes(is_grad_enabled=True, is_inference_enabled=False, autocast_dtypes={}))
_log_buffer = BufferingHandler(_MAX_LOG_RECORD_COUNT)


class PillowSettings(NamedTuple):
    """Pillow's global state that decides which files it decodes."""

    max_pixel_count: int | None
    loads_truncated_images: bool
    plugins: Mapping[str, Any]

    @classmethod
    def from_globals(cls) -> PillowSettings:
        plugins = {name: plugin for name, plugin in Image.OPEN.items() if not plugin[0].__module__.startswith("PIL.")}
        return cls(Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, plugins)

    def set_globals(self) -> None:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self.max_pixel_count, self.loads_truncated_images
        for name, plugin in self.plugins.items():
            Image.register_open(name, *plugin)


class LoopSettings(NamedTuple):
    row_count: int
    is_profiled: bool
    torch_modes: TorchModes | None


class GroupResult(NamedTuple):
    values: list[Any]
    chunk_limits: list[int]
    """The current result of each of the group's `WorkerPlan.chunk_limits`."""
    skips: dict[tuple[int, ...], Skip]
    stage_seconds: dict[str, float]
    log_messages: list[tuple[int, str]]


@dataclass(frozen=True, eq=False)
class WorkerPlan:
    """The snapshot that each worker loads."""

    plan: Plan
    groups: tuple[NodeGroup, ...]
    chunk_limits: list[list[ChunkLimit]]
    loop_outputs: tuple[Node, ...]
    """The nodes of `groups` whose values go to the consumer."""
    spanned_nodes: tuple[Node, ...]
    pillow_settings: PillowSettings = field(default_factory=PillowSettings.from_globals)
    module_globals: ModuleGlobals = field(default_factory=collect_module_globals)

    def __call__(self, session: WorkerSession) -> Callable[[tuple[int, RowKeys]], GroupResult]:
        settings: LoopSettings = session.arguments
        if settings.torch_modes not in _DEFAULT_TORCH_MODES:
            import torch  # noqa: F401  The modes must be set before a function imports it.
        self.pillow_settings.set_globals()
        assign_module_globals(self.module_globals)
        logger = logging.getLogger("feedframe")
        logger.handlers, logger.propagate = [_log_buffer], False
        execution_plan = build_execution_plan(self.plan, [node for group in self.groups for node in group])
        execution_plan = replace(execution_plan, spanned_nodes=frozenset(self.spanned_nodes))
        context = ExecutionContext(execution_plan, None, session.buffers, settings.row_count)
        context.token, context.torch_modes = session.token, settings.torch_modes
        return partial(self._compute_group, context, settings.is_profiled)

    def _compute_group(self, context: ExecutionContext, is_profiled: bool, request: tuple[int, RowKeys]) -> GroupResult:
        group_index, keys = request
        context = context.with_local_skips()
        context.profile = Profile() if is_profiled else None
        if self.spanned_nodes:  # Spans end with this request, because other workers compute the next batches.
            context.cursor = LoopCursor(self.plan.order, keys.epoch, range(keys.rows[0], keys.rows[-1] + 1))
        chunk, values = Chunk(context, keys), []
        for node in self.groups[group_index]:
            value = chunk[node]
            needs_isolation = node in self.loop_outputs or isinstance(value, DeferredImages)
            values.append(isolate_values(context, node, value, is_output=True) if needs_isolation else value)
        chunk_limits = [limit(context.estimates) for limit in self.chunk_limits[group_index]]
        log_messages = [(record.levelno, record.getMessage()) for record in _log_buffer.buffer]
        _log_buffer.flush()
        stage_seconds = context.profile.stages if context.profile else {}
        return GroupResult(values, chunk_limits, context.skips, stage_seconds, log_messages)
