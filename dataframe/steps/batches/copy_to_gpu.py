"""The `copy_to_gpu` step, which transfers batches to devices."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.execution.device_transfer import copy_to_device
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import StepKind
from feedframe.dataframe.plan.node import DeviceTransferNode, NodeKind, SchedulingHints
from feedframe.dataframe.plan.step_recording import record_step
from feedframe.dataframe.steps.tensors.value_dispatch import get_groups
from feedframe.dataframe.values.column_values import Values, to_rows
from feedframe.ops.errors import InputError
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.devices import Device, resolve_device
from feedframe.ops.runtime.lazy_imports import torch
from feedframe.ops.validation import normalize_names


@record_step(StepKind.DELIVERY)
def copy_to_gpu[Frame: FrameBase](
    self: Frame, device: Device | Sequence[Device] | None = None, *, columns: str | Iterable[str] | None = None
) -> Frame:
    """Copy each batch's tensors to a device. They are ready to use when the batch is returned.

    Transfers to a CUDA GPU use pinned memory and a side stream, and run ahead of the consumer.

    Args:
        device: Any torch device, or one per group of `combine`. The default is the current GPU.
        columns: The columns to copy. The default is all columns.

    Returns:
        A new frame whose tensors are on `device`.

    Raises:
        InputError: If the frame is not batched, if a device is invalid, or if `device` is None and there is no GPU.

    Example:
        >>> frame.combine(32, 2).copy_to_gpu(["cuda:0", "cuda:1"])
    """
    plan = self.plan
    if not plan.is_batched:
        raise InputError("copy_to_gpu requires batches: call it after batch or combine")
    requested: Any = device if isinstance(device, list | tuple) else [device]
    devices = list(map(_resolve_target_device, requested))
    if not devices:
        raise InputError("device must name at least one device, but is empty")

    def copy_batch(batch: Any) -> Any:
        if len(devices) == 1:
            return copy_to_device(batch, devices[0])
        if len(groups := get_groups(batch)) != len(devices):
            raise InputError(f"copy_to_gpu got {len(devices)} devices for {len(groups)} group(s)")
        return tuple(map(copy_to_device, groups, devices, strict=True))

    def compute(chunk: Chunk, batches: Values) -> Values:
        return [copy_batch(batch) for batch in to_rows(batches)]

    selected = plan.columns if columns is None else {name: plan.get_column(name) for name in normalize_names(columns)}
    gpus = tuple(filter(gpu.is_gpu, devices))
    hints = SchedulingHints(is_lightweight=all(target.type == "cpu" for target in devices))
    outputs = {}
    for name, column in selected.items():
        inputs = (column.node,)
        node = DeviceTransferNode(NodeKind.DEVICE_TRANSFER, "copy_to_gpu", compute, inputs, gpus=gpus, hints=hints)
        outputs[name] = replace(column, node=node)
    return self.with_plan(plan.with_columns(outputs))


def _resolve_target_device(device: Device | None) -> torch.device:
    if device is None and not torch.accelerator.is_available():
        raise InputError("copy_to_gpu found no GPU; to run without one, name a device: copy_to_gpu('cpu')")
    return resolve_device(torch.accelerator.current_device_index() if device is None else device)
