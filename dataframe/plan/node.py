"""The computation graph of a frame's columns."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from feedframe.dataframe.values.column_values import Indices, Values
from feedframe.ops.gpu_rendering.mirror import DeviceMirror
from feedframe.ops.runtime.lazy_imports import TorchDevice

MAX_CHUNK_ROWS = 1024
PIXEL_CHUNK_ROWS = 8
"""The chunk size for nodes that hold the decoded images of all rows at once."""
LIGHTWEIGHT_CHUNK_ROWS = 1 << 15
MAX_LIGHTWEIGHT_ROW_BYTES = 128
"""The maximum size of one row's value in a lightweight node."""

type ChunkEstimates = dict[Hashable, int]
"""The current chunk size estimates of one execution, keyed by the object that maintains each. An estimate that a
worker process maintains is keyed by its node."""
type ChunkLimit = Callable[[ChunkEstimates], int]


class NodeKind(Enum):
    """The node types that the planner, the cache and later steps distinguish."""

    COMPUTE = auto()
    SOURCE = auto()
    """A column of the data from which the frame was created."""
    DATASET = auto()
    CONCAT = auto()
    MAP = auto()
    """The result of the function of `map` or `map_batches`."""
    FILE_READ = auto()
    LAZY_IMAGE_READ = auto()
    """Opens image files as a recipe, which decodes them when it is rendered."""
    RECIPE_CONVERSION = auto()
    """Wraps arrays in a recipe, without changing them."""
    RECIPE_TRANSFORM = auto()
    IMAGE_SIZE = auto()
    """The size of its input image. It reads no pixels."""
    TRANSFORMED_SIZE = auto()
    """The size that results from its input, a node of geometric transforms."""
    SOURCE_TRANSFORM = auto()
    CACHE = auto()
    COLLATION = auto()
    """The argument of the function of `map_batches`: one batch for the whole chunk."""
    BATCH = auto()
    BATCH_SOURCE_TRANSFORM = auto()
    """The source transforms of its input, a batch of images. It reads no pixels."""
    COMBINE = auto()
    DEVICE_TRANSFER = auto()


IMAGE_SIZE_KINDS = (NodeKind.IMAGE_SIZE, NodeKind.TRANSFORMED_SIZE)
_FUSIBLE_KINDS = (NodeKind.LAZY_IMAGE_READ, NodeKind.RECIPE_CONVERSION, NodeKind.RECIPE_TRANSFORM)


@dataclass(frozen=True, kw_only=True)
class SchedulingHints:
    max_chunk_rows: int = MAX_CHUNK_ROWS
    """Lower for expensive rows, so that there are enough chunks for all threads."""
    get_chunk_rows: ChunkLimit | None = None
    """An additional limit, for nodes whose cost is measured at run time."""
    tasks_per_row: int = 1
    """The number of parallel tasks into which `compute` splits one row."""
    is_lightweight: bool = False
    """True for a few numpy calls on small values. A plan of only such nodes is faster without threads."""
    calls_user_code: bool = False
    requires_main_process: bool = False
    """True for a node that uses a device or a model. Neither it nor its consumers run in worker processes."""
    returns_new_memory: bool = False
    """If true, the only consumer of the values may modify them."""
    buffers_blocks: bool = False
    """Whether rows come from a per-process buffer of fetched blocks, so that reading one row again is expensive."""


@dataclass(frozen=True, eq=False)
class Node:
    """Computes values for a chunk of rows, as `compute(chunk, *values of the inputs)`."""

    kind: NodeKind
    label: str
    """For error messages and profiles only."""
    compute: Callable[..., Values]
    inputs: tuple[Node, ...] = ()
    indirect_inputs: tuple[Node, ...] = ()
    """Nodes that `compute` evaluates itself on other rows, such as the rows of a batch."""
    is_random: bool = False
    hints: SchedulingHints = SchedulingHints()
    reads_encoded_files: bool = False
    """Whether the values are whole files, such as JPEGs, from a tar shard or a Parquet file."""

    @property
    def is_fusible(self) -> bool:
        """Whether it only creates or extends a recipe, which is rendered once, when pixels are needed."""
        return self.kind in _FUSIBLE_KINDS


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredNode(Node):
    stored: Any
    """The backing array of the column, or None if its values are Python objects."""
    arrow_column: Any = None
    """The Arrow column from which the rows are converted to Python objects, if there is one."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrowReadNode(Node):
    read_arrow: Callable[..., Any]
    """Like `compute`, but returns an Arrow column instead of Python objects."""


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinNode(ArrowReadNode):
    """Evaluates its indirect input, a column of another frame, on the matching rows of that frame."""

    matched_rows: Indices
    """For each source row, the source row of the other frame, or -1."""
    other_source_length: int


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetNode(Node):
    dataset: Any
    column_names: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class FileReadNode(Node):
    pattern: str | None
    """Formats each value of the first input as a path."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceTransferNode(Node):
    gpus: tuple[TorchDevice, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class GpuBatchNode(DeviceTransferNode):
    """A batch node of `batch(device=)`. It runs in the process that uses the GPU."""

    column: str
    is_image: bool
    """Whether the column is known to hold images before any row is computed."""
    is_stacked: bool
    """If false, its images are rendered on the CPU and then copied."""
    mirrors: tuple[DeviceMirror, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class GpuCacheNode(Node):
    mirror: DeviceMirror


def collect_dependencies(nodes: Iterable[Node], *, include_indirect: bool = True) -> list[Node]:
    """Return `nodes` and their transitive inputs, without duplicates.

    With `include_indirect`, `indirect_inputs` are followed too.
    """
    visited = dict.fromkeys(nodes)
    pending = list(visited)
    while pending:
        node = pending.pop()
        inputs = node.inputs + node.indirect_inputs if include_indirect else node.inputs
        for dependency in inputs:
            if dependency not in visited:
                visited[dependency] = None
                pending.append(dependency)
    return list(visited)


def create_chunk_limit(nodes: Iterable[Node]) -> ChunkLimit:
    """Return a function that computes the maximum chunk size of `nodes` from the current estimates."""
    dependencies = collect_dependencies(nodes, include_indirect=False)
    max_rows = min((node.hints.max_chunk_rows for node in dependencies), default=MAX_CHUNK_ROWS)
    limits = [(node, node.hints.get_chunk_rows) for node in dependencies if node.hints.get_chunk_rows]
    return lambda estimates: min([max_rows, *(estimates.get(node) or limit(estimates) for node, limit in limits)])
