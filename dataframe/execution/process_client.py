"""The main process's side of `options(processes=)`: sends the plan once per loop, and then only row keys."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from feedframe.dataframe.execution.context import Chunk, ExecutionContext
from feedframe.dataframe.execution.process_server import GroupResult, LoopSettings, WorkerPlan
from feedframe.dataframe.plan.logical_plan import Plan, Step
from feedframe.dataframe.plan.node import DatasetNode, Node, NodeKind, collect_dependencies
from feedframe.dataframe.plan.process_partition import NodeGroup
from feedframe.dataframe.plan.row_order import RowKeys
from feedframe.dataframe.values.column_values import Values
from feedframe.ops.errors import InputError
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.log import logger
from feedframe.ops.runtime.process_pool import Session
from feedframe.ops.runtime.process_worker import call_parent
from feedframe.ops.runtime.snapshot import SnapshotPickler


def _request_from_main_process(node_index: int, chunk: Chunk, *inputs: Values) -> Any:
    """`inputs` are sent too, so that the main process does not call the functions that computed them again."""
    return call_parent((node_index, chunk.keys, list(inputs)))


def _reject_pruned_node(label: str, *_: Any) -> Values:
    raise AssertionError(f"{label} was evaluated in a worker process, but no node lists it as an input")


class _PlanPickler(SnapshotPickler):
    """Omits the columns, functions and arguments that the workers do not use. They may be large or unpicklable."""

    def __init__(self, worker_nodes: Sequence[Node], main_sources: Sequence[Node]) -> None:
        super().__init__()
        self._worker_nodes, self._main_sources = set(worker_nodes), main_sources

    def reducer_override(self, value: Any) -> Any:
        changes: dict[str, Any]
        if isinstance(value, Plan):
            changes = {"batching": None, "annotations": None}
        elif isinstance(value, Step):
            changes = {"arguments": ()}
        elif not isinstance(value, Node):
            return super().reducer_override(value)
        elif value in self._main_sources:
            compute = partial(_request_from_main_process, self._main_sources.index(value))
            hints = replace(value.hints, get_chunk_rows=None)
            changes = {"compute": compute, "indirect_inputs": (), "hints": hints, "dataset": None}
        elif value in self._worker_nodes or not (value.kind is NodeKind.SOURCE or value.hints.calls_user_code):
            changes = {}
        else:
            return Node, (value.kind, value.label, partial(_reject_pruned_node, value.label))
        return object.__new__, (type(value),), vars(value) | changes


class ProcessClient:
    """Computes the `groups` of one loop in worker processes."""

    def __init__(self, context: ExecutionContext, plan: Plan, groups: tuple[NodeGroup, ...]) -> None:
        self._groups = groups
        self._group_indices = {node: index for index, group in reversed(list(enumerate(groups))) for node in group}
        self._logged_messages: set[str] = set()
        nodes = collect_dependencies(self._group_indices)
        # Each worker would fetch and buffer every block.
        self._main_sources = [node for node in nodes if node.hints.buffers_blocks]
        try:
            pickler = self._pickle_plan(context, plan, nodes)
        except InputError as error:
            if not (datasets := [node for node in nodes if isinstance(node, DatasetNode)]):
                raise
            self._main_sources += datasets
            pickler = self._pickle_plan(context, plan, nodes)
            logger.warning("from_dataset reads its items in the main process: %s", error.__cause__)
        # Selecting a GPU would create a CUDA context in every worker.
        torch_modes = context.torch_modes and context.torch_modes._replace(gpu_index=None)
        settings = LoopSettings(context.row_count, context.profile is not None, torch_modes)
        # The buffer pool lives as long as the source, so a rebuilt pipeline finds its columns in shared memory.
        self._session = Session(context.options.processes, pickler, settings, (groups[0][0], context.buffers))

    def __contains__(self, node: Node) -> bool:
        return node in self._group_indices

    def compute_group(self, chunk: Chunk, node: Node) -> dict[Node, Values]:
        """Return the values of `node`, and of the other nodes in its group, for the rows of `chunk`."""
        context, index = chunk.context, self._group_indices[node]
        context.token.raise_if_cancelled()
        call = partial(self._session.call_handler, (index, chunk.keys), partial(self._read_main_source, context))
        result: GroupResult = context.profile.call_timed(None, call) if context.profile else call()
        context.estimates.update(zip(self._sized_nodes[index], result.chunk_limits, strict=True))
        context.skips.update(result.skips)
        if context.profile:
            context.profile.add_stage_seconds(result.stage_seconds)
        for level, message in result.log_messages:
            if message not in self._logged_messages:  # Every worker reports a full cache, for example.
                self._logged_messages.add(message)
                logger.log(level, "%s", message)
        return dict(zip(self._groups[index], result.values, strict=True))

    def close(self) -> None:
        self._session.close()

    def _read_main_source(self, context: ExecutionContext, request: tuple[int, RowKeys, list[Values]]) -> Values:
        node_index, keys, inputs = request
        node, context = self._main_sources[node_index], copy.copy(context)
        context.remote_nodes = context.profile = None  # The worker's profile includes the wait.
        values = Chunk(context, keys, dict(zip(node.inputs, inputs, strict=True)))[node]
        return values.to_pixels() if isinstance(values, Recipe) else values  # A recipe holds addresses.

    def _pickle_plan(self, context: ExecutionContext, plan: Plan, nodes: list[Node]) -> SnapshotPickler:
        self._sized_nodes, chunk_limits = [], []
        for group in self._groups:
            limits = {
                node: node.hints.get_chunk_rows
                for node in collect_dependencies(group, include_indirect=False)
                if node.hints.get_chunk_rows and node not in self._main_sources
            }
            self._sized_nodes.append(list(limits))
            chunk_limits.append(list(limits.values()))
        serial_plan = replace(plan, options=replace(plan.options, workers=0, processes=0))
        outputs = tuple(node for node in context.execution_plan.outputs if node in self)
        spanned_nodes = tuple(node for node in nodes if node in context.execution_plan.spanned_nodes)
        pickler = _PlanPickler(nodes, self._main_sources)
        try:
            pickler.dump(WorkerPlan(serial_plan, self._groups, chunk_limits, outputs, spanned_nodes))
        except Exception as error:
            raise InputError(
                f"options(processes=) requires functions and columns that can be pickled: {error}. Create such "
                "objects inside the function, or pass processes=0"
            ) from error
        return pickler
