"""The steps that collate rows into batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from feedframe.dataframe.execution.batch_builder import BatchAssembler, BatchBuilder
from feedframe.dataframe.execution.collator import IMAGE_DTYPES, CollationSpec
from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.execution.isolation import copy_batched_objects
from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan, StepKind, get_output_nodes
from feedframe.dataframe.plan.node import GpuCacheNode, Node, NodeKind, SchedulingHints, collect_dependencies
from feedframe.dataframe.plan.row_order import GroupOrder
from feedframe.dataframe.plan.step_recording import create_batching, describe_call, record_step, step
from feedframe.dataframe.steps.batches.copy_to_gpu import copy_to_gpu
from feedframe.dataframe.steps.columns.projection import select
from feedframe.dataframe.values.column_values import Values
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.gpu_rendering.gpu_renderer import GpuRenderer, require_triton
from feedframe.ops.rendering.cpu_renderer import Layout
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.devices import Device, resolve_device
from feedframe.ops.runtime.lazy_imports import torch
from feedframe.ops.runtime.process_worker import is_worker_process
from feedframe.ops.validation import get_dtype_name, normalize_names, require_choice, require_integer


@record_step(StepKind.DELIVERY)
def batch[Frame: FrameBase](
    self: Frame,
    size: int,
    layout: Layout = "NCHW",
    *,
    last: Literal["keep", "drop", "wrap"] = "keep",
    dtype: torch.dtype | str | None = None,
    ragged: str | Iterable[str] = (),
    images: str | Iterable[str] | None = None,
    device: Device | None = None,
) -> Frame:
    """Collate rows into batches of torch tensors. The caller owns each batch.

    Values other than images are stacked unchanged. Strings and per-object columns become lists.

    Args:
        size: The number of rows per batch.
        layout: The axis order of images: "NCHW" or "NHWC".
        last: How to handle an incomplete last batch: "keep" it, "drop" it, or "wrap", which fills it by repeating
            its rows and adds a boolean column `valid` that is false for the repeats.
        dtype: The dtype of images. Floating-point images are on the 0..1 scale until they are normalized.
        ragged: Columns to return as lists instead of stacking them.
        images: The columns to which `layout` and `dtype` apply. The default is the results of image steps, and
            rank-3 values whose last axis has at most 4 elements.
        device: The device of the batch's tensors. A CUDA GPU also renders the images, from uploaded source pixels.

    Returns:
        A new frame whose rows are batches.

    Raises:
        InputError: If an argument is invalid or, during iteration, if the values of a column cannot be stacked.

    Example:
        >>> for batch in frame.batch(64, dtype=torch.float32):
        ...     model(batch["image"])
    """
    import torch  # noqa: F401  Import here, rather than on a worker thread while the consumer waits.

    plan = self.plan
    size = require_integer("size", size)
    require_choice("last", last, ("keep", "drop", "wrap"))
    ragged, images = normalize_names(ragged), None if images is None else normalize_names(images)
    specs = _create_collation_specs(plan, layout, dtype, ragged, images)
    device = None if device is None else resolve_device(device)
    if device is not None and gpu.is_gpu(device):
        renderer = _create_gpu_renderer(plan, device)
        specs = {name: replace(spec, renderer=renderer) for name, spec in specs.items()}
    builder = BatchBuilder(plan, specs, size, wraps=last == "wrap")
    columns = {name: builder.create_column(name) for name in plan.columns}
    if last == "wrap":
        if "valid" in columns:
            raise InputError("last='wrap' adds the column 'valid', but the frame has one; rename it first")
        hints = SchedulingHints(is_lightweight=True)
        columns["valid"] = Column(Node(NodeKind.BATCH, "batch", builder.compute_valid_mask, hints=hints))
    options = {"layout": layout, "last": last, "dtype": dtype, "ragged": ragged, "images": images}
    batching = create_batching(plan, batch, size=size, device=device, **options)
    order = GroupOrder.from_members(plan.order, "batch", size, drops_remainder=last == "drop")
    plan = replace(plan, order=order, columns=columns, is_batched=True, batching=batching)
    batches = self.with_plan(replace(plan, rng_salt=order.rank, global_rows_per_step=plan.global_rows_per_step * size))
    if device is None:
        return batches
    return self.with_plan(replace(copy_to_gpu(batches, device).plan, batching=batching))


@step
def map_batches[Frame: FrameBase](
    self: Frame,
    fn: Callable[[Row], Sequence[Any]],
    *columns: str,
    into: str,
    size: int,
    layout: Layout = "NCHW",
    dtype: torch.dtype | str | None = None,
    pin_for: Device | None = None,
    arrays: bool = False,
) -> Frame:
    """Add a column that is computed in batches, without batching the frame.

    `fn` runs on a worker thread of the main process, under the grad and autocast modes in which the loop started.

    Args:
        fn: Receives `columns` as `batch` collates them, and returns one value per row.
        *columns: The input columns.
        into: The output column.
        size: The maximum number of rows per call.
        layout: The axis order of images: "NCHW" or "NHWC".
        dtype: The dtype of images. Floating-point images are on the 0..1 scale until they are normalized.
        pin_for: If this is a GPU, images are allocated in pinned memory for it.
        arrays: If true, stacked images are NumPy arrays.

    Returns:
        A new frame with the column `into`.

    Raises:
        InputError: If `into` is an annotated image or, during iteration, if `fn` returns the wrong number of
            values.

    Example:
        >>> frame.map_batches(lambda batch: model(batch["image"]), "image", into="embedding", size=16)
    """
    plan = select(self, *columns).plan
    if annotations := list(self.plan.get_annotation_columns(into)):
        raise InputError(f"into={into!r} would replace the image that {annotations} annotate")
    specs = _create_collation_specs(plan, layout, dtype, (), None)
    if arrays:
        specs = {name: replace(spec, as_array=True) for name, spec in specs.items()}
    pinned_specs = specs
    if pin_for is not None and gpu.is_gpu(device := resolve_device(pin_for)):
        pinned_specs = {name: replace(spec, pinned_for=device) for name, spec in specs.items()}
    operation, inputs = describe_call("map_batches", fn), tuple(get_output_nodes(plan.columns.values()))

    def collate_rows(chunk: Chunk, *columns: Values) -> Any:
        # A later `cache` replaces the input nodes, so the values are passed on instead of being computed again.
        input_chunk = Chunk(chunk.context, chunk.keys, dict(zip(inputs, columns, strict=True)))
        chunk_specs = specs if is_worker_process() else pinned_specs
        assembler = BatchAssembler(plan.columns, chunk_specs, chunk.keys, chunk.context)
        assembler.add_slice(0, input_chunk)
        return assembler.build_batch()

    def compute(chunk: Chunk, arguments: Row) -> Values:
        arguments.update({name: copy_batched_objects(values) for name, values in arguments.items()})
        results = list(fn(arguments))
        if len(results) != len(chunk):
            raise InputError(f"{operation} got {len(chunk)} rows, but returned {len(results)} values")
        return results

    size = require_integer("size", size)
    hints = SchedulingHints(max_chunk_rows=size, calls_user_code=True, requires_main_process=True)
    collation = Node(NodeKind.COLLATION, "batch", collate_rows, inputs)
    node = Node(NodeKind.MAP, operation, compute, (collation,), hints=hints)
    return self.with_plan(self.plan.with_columns({into: Column(node)}))


def _create_gpu_renderer(plan: Plan, device: torch.device) -> GpuRenderer:
    require_triton()
    nodes = collect_dependencies(get_output_nodes(plan.columns.values()))
    mirrors = tuple(dict.fromkeys(node.mirror for node in nodes if isinstance(node, GpuCacheNode)))
    for mirror in mirrors:
        if mirror.device != device:
            raise InputError(f"device is {device}, but cache has device={mirror.device}; pass the same device to both")
    return GpuRenderer(device, mirrors)


def _create_collation_specs(
    plan: Plan, layout: Layout, dtype: Any, ragged: tuple[str, ...], images: tuple[str, ...] | None
) -> dict[str, CollationSpec]:
    require_choice("layout", layout, ("NCHW", "NHWC"))
    for name in (*ragged, *(images or ())):
        plan.get_column(name)
    image_dtype = None if dtype is None else get_dtype_name(dtype)
    if image_dtype is not None:
        require_choice("dtype", image_dtype, IMAGE_DTYPES)

    def create_spec(name: str, column: Column) -> CollationSpec:
        is_image = column.role in ("plain", "views") if images is None else name in images
        if is_image and column.is_normalized and image_dtype == "uint8":
            raise InputError(f"column {name!r} is normalized, so it cannot be batched as uint8")
        spec = CollationSpec(name, layout if is_image else None, image_dtype, name in ragged or column.is_per_object)
        if is_image and column.role == "views":
            return replace(spec, content="views")
        if images is not None or column.is_image:
            return spec
        return replace(spec, content="mapped-image" if column.replaced_sizes else "unknown")

    return {name: create_spec(name, column) for name, column in plan.columns.items()}
