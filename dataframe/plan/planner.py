"""Rewrites logical plans, and builds the execution plan, which holds every scheduling decision.

A rewrite runs when its step is called, because later steps validate their arguments against the result.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from feedframe.dataframe.plan.chunk_sizing import ChunkSizer
from feedframe.dataframe.plan.logical_plan import Options, Plan, get_output_nodes
from feedframe.dataframe.plan.node import (
    PIXEL_CHUNK_ROWS,
    ChunkEstimates,
    ChunkLimit,
    DeviceTransferNode,
    FileReadNode,
    Node,
    NodeKind,
    collect_dependencies,
    create_chunk_limit,
)
from feedframe.dataframe.plan.row_order import RowOrder, SequentialOrder
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.lazy_imports import TorchDevice
from feedframe.ops.runtime.thread_pool import get_default_thread_count

_COALESCED_CHUNK_BYTES = 36 << 20
_MIN_PREFETCH_DEPTH = 3
"""With fewer chunks in flight, one of two workers would often be idle."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExecutionPlan:
    options: Options
    outputs: tuple[Node, ...]
    required_nodes: frozenset[Node]
    consumer_counts: Counter[Node]
    """The number of nodes and outputs that read each node's values."""
    shared_reads: frozenset[Node]
    """The nodes that run once for adjacent repeats of a row. See `execution/shared_reads.py`."""
    gpus: set[TorchDevice]
    pinned_outputs: Mapping[Node, TorchDevice]
    """The batch nodes that are written to pinned memory, each with the GPU that it is copied to."""
    thread_count: int
    prefetch_depth: int
    is_coalescing: bool
    """Whether several small batches are computed in one chunk, to amortize the Python overhead."""
    spanned_nodes: frozenset[Node]
    """The batch nodes whose recipes are computed for several batches at once. See `execution/row_spans.py`."""
    get_chunk_rows: ChunkLimit
    output_sizer: ChunkSizer | None
    """Set if the size of the delivered rows limits the chunk size."""
    is_timed: bool
    """Whether the measured duration also limits the chunk size, because user functions cannot be interrupted."""
    replaced_orders: Mapping[RowOrder, RowOrder]

    def get_order(self, order: RowOrder) -> RowOrder:
        """Return what this execution uses instead of `order`, to which a node refers."""
        return self.replaced_orders.get(order, order)


def push_below_batch(plan: Plan, step_name: str, apply_step: Callable[[Plan], Plan]) -> Plan:
    """Apply a per-row step to the rows of the batched `plan`, and batch the result with the same arguments."""
    if plan.batching is None:
        raise InputError(f"{step_name} operates on unbatched rows: call it before or directly after batch")
    batches = plan.batching.apply(apply_step(plan.batching.rows))
    return replace(batches, options=plan.options, rewrites=(*batches.rewrites, f"{step_name} moved before batch"))


def substitute_nodes(plan: Plan, replacements: dict[Node, Node]) -> Plan:
    """Substitute `replacements` in the graph of every column. `explain()` reports the first one."""
    original, substitute = next(iter(replacements.items()))

    def replace_node(node: Node) -> Node:
        if node not in replacements:
            inputs = tuple(map(replace_node, node.inputs))
            replacements[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
        return replacements[node]

    columns = {name: column.with_nodes(replace_node) for name, column in plan.columns.items()}
    return replace(plan, columns=columns, rewrites=(*plan.rewrites, f"{original.label} replaced by {substitute.label}"))


def build_execution_plan(plan: Plan, outputs: Sequence[Node] | None = None, *, stride: int = 1) -> ExecutionPlan:
    """Plan a loop over the rows of `plan` or, if `outputs` is provided, the computation of only those nodes.

    The loop visits every `stride`-th row, as that of a DataLoader worker does.
    """
    options, is_loop = plan.options, outputs is None
    outputs = tuple(get_output_nodes(plan.columns.values()) if outputs is None else outputs)
    required_nodes = collect_dependencies(outputs)
    transfers = [node for node in required_nodes if isinstance(node, DeviceTransferNode) and node.gpus]
    is_lightweight = all(node.hints.is_lightweight for node in required_nodes)
    thread_count = _choose_thread_count(options, is_lightweight)

    # `prefetch` and `on_error="skip"` count batches, so they need one batch per chunk.
    is_coalescing = is_loop and plan.is_batched and options.prefetch is None and options.on_error == "raise"
    has_images = any(column.source_transform or column.sizes for column in plan.columns.values())
    node_limit, sizer = create_chunk_limit(outputs), None
    if is_loop and not is_lightweight and (is_coalescing if plan.is_batched else has_images):
        sizer = ChunkSizer(1, _COALESCED_CHUNK_BYTES) if plan.is_batched else ChunkSizer()

    def get_chunk_rows(estimates: ChunkEstimates) -> int:
        if sizer:
            return min(node_limit(estimates), sizer.get_chunk_rows(estimates))
        return 1 if is_loop and plan.is_batched and not is_coalescing else node_limit(estimates)

    return ExecutionPlan(
        options=options,
        outputs=outputs,
        required_nodes=frozenset(required_nodes),
        consumer_counts=_count_consumers(outputs, required_nodes),
        shared_reads=_find_shared_reads(required_nodes) if plan.order.has_adjacent_repeats else frozenset(),
        gpus={gpu for node in transfers for gpu in node.gpus},
        pinned_outputs=_find_pinned_outputs(transfers),
        thread_count=thread_count,
        prefetch_depth=options.prefetch or _choose_prefetch_depth(options, thread_count, outputs),
        is_coalescing=is_coalescing,
        spanned_nodes=_find_spanned_nodes(plan, outputs, stride) if is_loop else frozenset(),
        get_chunk_rows=get_chunk_rows,
        output_sizer=sizer,
        is_timed=is_coalescing and any(node.hints.calls_user_code for node in required_nodes),
        replaced_orders=plan.replaced_orders,
    )


def _count_consumers(outputs: Iterable[Node], nodes: Iterable[Node]) -> Counter[Node]:
    consumers = (node for node in nodes if node.kind not in (NodeKind.IMAGE_SIZE, NodeKind.BATCH_SOURCE_TRANSFORM))
    return Counter(chain(outputs, *(node.inputs + node.indirect_inputs for node in consumers)))


def _find_shared_reads(nodes: Iterable[Node]) -> frozenset[Node]:
    """A path that a random step computes may differ between the repeats of a row."""
    reads = (node for node in nodes if isinstance(node, FileReadNode) or node.kind is NodeKind.LAZY_IMAGE_READ)
    return frozenset(read for read in reads if not any(node.is_random for node in collect_dependencies([read])))


def _find_pinned_outputs(transfers: Iterable[DeviceTransferNode]) -> dict[Node, TorchDevice]:
    pinned_outputs = {}
    for transfer in transfers:
        if transfer.kind is NodeKind.BATCH:
            continue
        (source,) = transfer.inputs
        source = source.inputs[0] if source.kind is NodeKind.COMBINE else source
        if source.kind is NodeKind.BATCH:
            pinned_outputs[source] = transfer.gpus[0]
    return pinned_outputs


def _find_spanned_nodes(plan: Plan, outputs: Iterable[Node], stride: int) -> frozenset[Node]:
    """Computing ahead requires consecutive batches, and rows that are recipes and run no user function."""
    nodes = [node for node in collect_dependencies(outputs, include_indirect=False) if node.kind is NodeKind.BATCH]
    row_nodes = collect_dependencies(row_node for node in nodes for row_node in node.indirect_inputs)
    is_in_order = stride == 1 and isinstance(plan.order, SequentialOrder) and plan.options.prefetch is None
    has_recipes = any(node.is_fusible for node in row_nodes)
    has_costly_rows = any(
        node.hints.calls_user_code or node.hints.max_chunk_rows <= PIXEL_CHUNK_ROWS or node.kind is NodeKind.BATCH
        for node in row_nodes
    )
    return frozenset(nodes if is_in_order and has_recipes and not has_costly_rows else ())


def _choose_thread_count(options: Options, is_lightweight: bool) -> int:
    if options.workers is not None:
        return options.workers
    # A request to a worker process blocks its thread, so twice as many threads keep a request queued for each process.
    return 0 if is_lightweight else max(get_default_thread_count(), 2 * options.processes)


def _choose_prefetch_depth(options: Options, thread_count: int, outputs: Iterable[Node]) -> int:
    """Return a depth that provides two tasks per thread, counting the slices of a batch as tasks."""
    nodes = collect_dependencies(outputs, include_indirect=False)
    tasks_per_row = max((node.hints.tasks_per_row for node in nodes), default=1)
    return max(_MIN_PREFETCH_DEPTH, ceil_divide(2 * thread_count, tasks_per_row), 2 * options.processes)
