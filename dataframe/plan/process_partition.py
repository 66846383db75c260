"""Decides which nodes worker processes compute under `options(processes=)`, and which the main process does."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from feedframe.dataframe.plan.node import DeviceTransferNode, Node, NodeKind, StoredNode, collect_dependencies
from feedframe.dataframe.plan.planner import ExecutionPlan
from feedframe.ops.runtime.process_worker import is_worker_process

type NodeGroup = tuple[Node, ...]
"""Nodes that one request evaluates on the same rows, so that their shared inputs are computed once."""

_MATERIALIZED_KINDS = (
    NodeKind.MAP,
    NodeKind.COLLATION,
    NodeKind.BATCH,
    NodeKind.BATCH_SOURCE_TRANSFORM,
    NodeKind.COMBINE,
)
"""The kinds whose values are never recipes."""


def find_process_groups(execution_plan: ExecutionPlan) -> tuple[NodeGroup, ...]:
    """Return the nodes whose values the workers send to the main process. The workers also compute their inputs."""
    if not execution_plan.options.processes or sys.platform == "win32" or is_worker_process():
        return ()
    outputs = execution_plan.outputs
    groups = _collect_groups(outputs, _find_main_process_nodes(collect_dependencies(outputs)))
    return tuple(group for group in groups if not all(map(_is_faster_on_threads, collect_dependencies(group))))


def _is_faster_on_threads(node: Node) -> bool:
    return node.hints.is_lightweight or node.hints.buffers_blocks


def _holds_objects(node: Node) -> bool:
    return isinstance(node, StoredNode) and node.stored is None


def _find_main_process_nodes(nodes: Collection[Node]) -> set[Node]:
    main_nodes = {node for node in nodes if node.hints.requires_main_process or isinstance(node, DeviceTransferNode)}
    previous_count = 0
    while previous_count < (previous_count := len(main_nodes)):
        # The columns of a batch are built together, so that on_error="skip" replaces the same rows in each.
        grouping_kinds = {node.kind for node in main_nodes if node.indirect_inputs}
        for node in reversed(list(nodes)):
            is_dependent = not main_nodes.isdisjoint(node.inputs + node.indirect_inputs)
            if is_dependent or (node.indirect_inputs and node.kind in grouping_kinds):
                main_nodes.add(node)
    # A recipe cannot leave its process, and rendering it early would change the result of a step that extends it.
    pending = list(main_nodes)
    while pending:
        node = pending.pop()
        if not node.hints.calls_user_code and node.kind is not NodeKind.DEVICE_TRANSFER:
            for source in node.inputs + node.indirect_inputs:
                if not (source in main_nodes or source.kind in _MATERIALIZED_KINDS or source.hints.calls_user_code):
                    main_nodes.add(source)
                    pending.append(source)
    return main_nodes


def _collect_groups(outputs: Iterable[Node], main_nodes: set[Node]) -> Iterator[NodeGroup]:
    """Yield the group for the rows of `outputs`, and then those for the rows that they read indirectly."""
    nodes = list(dict.fromkeys(outputs))
    indirect_outputs: defaultdict[tuple[NodeKind, int], list[Node]] = defaultdict(list)
    for node in nodes:
        if node in main_nodes:
            nodes.extend(source for source in node.inputs if source not in nodes)
            for index, source in enumerate(node.indirect_inputs):
                # Each part of a concat has its own row indices.
                indirect_outputs[node.kind, index if node.kind is NodeKind.CONCAT else 0].append(source)
    # Stored Python objects need no computation, and may be impossible to pickle.
    yield tuple(node for node in nodes if node not in main_nodes and not _holds_objects(node))
    for sources in indirect_outputs.values():
        yield from _collect_groups(sources, main_nodes)
