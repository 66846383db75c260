"""Integration with Lightning and Accelerate: follows their counters, and rejects unsupported setups.

Neither library notifies the dataset that it iterates, so both are detected on the call stack and never imported.
"""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from types import FrameType
from typing import Any

from feedframe.dataframe.consumption.resuming import create_position, is_order_replaced, plan_loop
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.row_order import DerivedOrder, RowKeys
from feedframe.dataframe.state.loop_progress import EpochPosition
from feedframe.ops.errors import InputError
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.distributed import get_world_size, has_process_group

_LIGHTNING_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_DATA_LOADER_MODULE = "torch.utils.data.dataloader"
_ACCELERATE_MODULE = "accelerate.data_loader"
_WRAPPER_PACKAGES = (
    "feedframe.",
    "torch.utils.data.",
    "lightning_utilities.",
    "lightning.fabric.",
    "lightning_fabric.",
)


def validate_sharding(plan: Plan) -> None:
    """Raise if `shard()` was called before the launcher started the other ranks."""
    if plan.detected_world_size == 1 and (world_size := get_world_size()) > 1:
        raise InputError(
            f"shard() was called before this process became one of {world_size} ranks, so it kept every row. "
            "Call it once the ranks are running: in Lightning, build the frame in train_dataloader()"
        )


def validate_ranks(plan: Plan) -> None:
    """Raise if a loop over `plan` would give the same rows to several ranks of a trainer."""
    validate_sharding(plan)
    if plan.is_sharded or not has_process_group() or (world_size := get_world_size()) == 1:
        return
    if _find_direct_callers(_LIGHTNING_PACKAGES) or _is_duplicated_under_accelerate(plan):
        raise InputError(
            f"each of the {world_size} ranks would receive every row, because Lightning and Accelerate do "
            "not shard a frame. Add shard(equal=True) after shuffle() for training, or shard() for "
            "evaluation; shard(0, 1) states that this rank reads every row"
        )


def validate_indexing(frame: FrameBase) -> None:
    """Raise if a DataLoader uses an epoch-dependent frame as a map-style dataset, which has no epochs."""
    if frame.pipeline.pinned_epoch is not None or not frame.plan.is_epoch_dependent:
        return
    if any(_iterate_stack("torch.utils.data._utils.fetch")):
        raise InputError(
            "a DataLoader that indexes this frame would repeat one epoch's order and augmentation forever. "
            "Iterate frame.batch(n) directly, or use DataLoader(frame.batch(n).to_dataset(), batch_size=None). "
            "To index one fixed epoch, use frame.epoch(n)"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _CycleOrder(DerivedOrder):
    """An additional pass over the rows within one epoch, with a different order and different random parameters."""

    cycle: int

    def resolve(self, keys: RowKeys) -> RowKeys:
        order_epochs = keys.order_epochs + (self.cycle << 32)
        return self.parent.resolve(replace(keys.with_repeat_id(-self.cycle << 32), order_epochs=order_epochs))


def follow_lightning(plan: Plan, saved_position: EpochPosition) -> tuple[Plan, EpochPosition | None]:
    """Return the plan to iterate and its start position under Lightning's `fit`, or else `plan` and None."""
    loop = _find_lightning_loop()
    if loop is None or loop.trainer.state.fn != "fit":
        return plan, None
    loaders = (caller.f_locals.get("loader") for caller in _iterate_stack(_DATA_LOADER_MODULE))
    batch_size = next((loader.batch_size for loader in loaders if loader is not None), None)
    position, cycle = _get_lightning_position(plan, loop, batch_size or 1)
    if position.epoch == saved_position.epoch and is_order_replaced(plan, saved_position):
        return plan, saved_position  # The trainer's counters do not identify the rows that other ranks consumed.
    if cycle:
        plan = replace(plan, order=_CycleOrder(**plan.order.get_inherited_fields(), parent=plan.order, cycle=cycle))
        position = create_position(plan, position.epoch, position.row_count)
    return plan, position


def adjust_lightning_progress(plan: Plan, position: EpochPosition) -> None:
    """If Lightning is restoring a checkpoint of another number of ranks, convert its batch counters.

    It ends an epoch when its counter reaches `len(frame)`, so the counter must leave exactly the remaining steps.
    """
    loop = _find_lightning_loop("setup_data")
    if loop is None:
        return
    if _get_combination_mode(loop):
        raise InputError("with several training loaders, Lightning must resume on the same number of ranks")
    progress = loop.epoch_loop.batch_progress
    step_count = _limit_step_count(loop.trainer, plan.order.length)
    epoch, step = position.epoch - 1, step_count
    if position.is_mid_epoch:
        epoch = position.epoch
        if not progress.is_last_batch:
            step = min(plan.order.length - len(plan_loop(plan, position).positions), step_count - 1)
    for tracker, count in ((progress.current, step), (progress.total, epoch * step_count + step)):
        if difference := tracker.processed and count - tracker.processed:
            for name, value in asdict(tracker).items():
                setattr(tracker, name, value + difference)


def attach_to_lightning(frame: FrameBase, dataset: Any) -> bool:
    """If Lightning is setting up a DataLoader with workers on `dataset`, make them follow the trainer."""
    loop = _find_lightning_loop("setup_data")
    if loop is None:
        return False
    plan, pipeline = frame.plan, frame.pipeline
    validate_ranks(plan)
    loaders = (caller.f_locals.get("self") for caller in _iterate_stack(_DATA_LOADER_MODULE))
    loader: Any = next((loader for loader in loaders if getattr(loader, "dataset", None) is dataset), None)
    if loader is None or not loader.num_workers:
        return False
    batch_size = loader.batch_size
    if batch_size is not None and loader.num_workers > 1:
        raise InputError(
            f"with batch_size={batch_size} and num_workers={loader.num_workers}, each worker ends with a "
            "short batch, and Lightning stops before the last ones. Pass frame.batch(n) directly, "
            "or use DataLoader(frame.batch(n).to_dataset(), batch_size=None)"
        )

    if loop.trainer.state.fn != "fit":
        return False
    if loop is loop.trainer.fit_loop and plan.is_epoch_dependent and _get_combination_mode(loop) == "max_size_cycle":
        raise InputError(
            "Lightning restarts the shorter of several training loaders, and a DataLoader's workers would "
            "repeat their augmentation. Pass the frames to Lightning directly"
        )

    def update_position(_epoch: int = 0) -> None:
        pipeline.get_worker_epochs().set_position(_get_lightning_position(plan, loop, batch_size or 1)[0])

    update_position()
    loader.sampler.set_epoch = update_position  # Lightning calls this before each epoch.
    return True


def _find_lightning_loop(method_name: str | None = None) -> Any:
    for caller in _find_direct_callers(_LIGHTNING_PACKAGES):
        instance = caller.f_locals.get("self")
        if hasattr(instance, "trainer") and method_name in (None, caller.f_code.co_name):
            return instance
    return None


def _get_combination_mode(fit_loop: Any) -> str | None:
    """Return the mode in which Lightning combines its training loaders, or None if there is only one."""
    combined_loader = fit_loop._combined_loader
    return str(combined_loader._mode) if combined_loader is not None and len(combined_loader.flattened) > 1 else None


def _get_lightning_position(plan: Plan, loop: Any, batch_size: int) -> tuple[EpochPosition, int]:
    """Return the start position, and the number of completed passes over the rows in this epoch.

    Both come from the trainer's counters, which Lightning's checkpoints restore for any type of loader.
    """
    trainer, rows_per_step = loop.trainer, plan.global_rows_per_step * batch_size
    fit_loop = trainer.fit_loop
    epoch_progress, batch_progress = fit_loop.epoch_progress.current, fit_loop.epoch_loop.batch_progress
    if loop is not fit_loop and loop is not fit_loop.epoch_loop:
        return EpochPosition(epoch_progress.processed), 0
    step_count = ceil_divide(plan.order.length, batch_size) or 1
    has_constant_epoch_length = not (trainer.reload_dataloaders_every_n_epochs or _get_combination_mode(fit_loop))
    if trainer.max_steps != -1 and has_constant_epoch_length:
        # Lightning counts an epoch that `max_steps` ended early twice, so only its step count is reliable.
        epoch, step = divmod(batch_progress.total.processed, max(_limit_step_count(trainer, step_count), 1))
        return create_position(plan, epoch, step * rows_per_step), 0
    if loop is fit_loop and not (fit_loop.restarting and epoch_progress.started):
        return EpochPosition(epoch_progress.processed), 0
    if loop is fit_loop and batch_progress.is_last_batch:
        return EpochPosition(max(epoch_progress.started, epoch_progress.processed)), 0
    cycle, step = divmod(batch_progress.current.processed, step_count)
    return create_position(plan, epoch_progress.processed, step * rows_per_step), cycle


def _limit_step_count(trainer: Any, step_count: int) -> int:
    limit = trainer.limit_train_batches
    return min(step_count, limit) if isinstance(limit, int) else int(step_count * limit)


def find_accelerate_loader() -> tuple[Any, bool]:
    """Return the calling loader from `Accelerator.prepare`, or None, and whether it is iterating."""
    callers = _find_direct_callers((_ACCELERATE_MODULE,))
    if not callers:
        return None, False
    return callers[-1].f_locals["self"], callers[-1].f_code.co_name != "set_epoch"


def validate_accelerate_loader(plan: Plan, loader: Any, start: EpochPosition) -> None:
    """Raise if the loader from `Accelerator.prepare` would drop, repeat or truncate rows."""
    world_size, is_dispatcher = get_world_size(), hasattr(loader, "slice_fn")
    per_object_columns = [name for name, column in plan.columns.items() if column.is_per_object]
    row_count = min(plan.total_row_count, plan.order.length * plan.global_rows_per_step) - start.row_count
    if world_size > 1 and plan.world_size > 1:
        cause = "shards a DataLoader again, which would drop rows of this sharded frame"
    elif world_size > 1 and (not is_dispatcher or row_count % world_size):
        cause = f"would repeat rows to give {world_size} ranks equal batches"
    elif is_dispatcher and per_object_columns:
        cause = f"slices each tensor of a batch, which would truncate the per-object columns {per_object_columns}"
    else:
        return
    raise InputError(
        f"Accelerator.prepare {cause}. Iterate frame.shard(equal=True).batch(n) directly, without a DataLoader, "
        "and save it with accelerator.register_for_checkpointing(frame)"
    )


def count_received_steps(loader: Any, fetched_count: int) -> int:
    """Exclude the batch that Accelerate's `loader` prefetches for each rank from `fetched_count`."""
    if loader.end_of_dataloader:
        return fetched_count
    prefetch_count = (loader.batch_size or 1) * (1 if getattr(loader, "split_batches", True) else get_world_size())
    return max(0, fetched_count - 1) // prefetch_count * prefetch_count


def _is_duplicated_under_accelerate(plan: Plan) -> bool:
    """Whether every rank iterates all rows of `plan`.

    The main process cannot distinguish that from a loop that only it runs, such as validation, so it reports only
    an epoch-dependent order.
    """
    module = sys.modules.get("accelerate.state")
    if module is None or not module.PartialState._shared_state or not plan.is_batched:
        return False
    is_direct_loop = find_accelerate_loader()[0] is None
    return is_direct_loop and (plan.order.is_epoch_dependent or not module.PartialState().is_main_process)


def _find_direct_callers(packages: tuple[str, ...]) -> list[FrameType]:
    """Return the stack frames of `packages`, innermost first, that call Feedframe with no user code in between."""
    callers = []
    for caller in _iterate_stack():
        name = _get_module_name(caller)
        if name.startswith(packages):
            callers.append(caller)
        elif not name.startswith(_WRAPPER_PACKAGES):
            break
    return callers


def _iterate_stack(module_prefix: str = "") -> Iterator[FrameType]:
    stack = traceback.walk_stack(sys._getframe(1))
    return (caller for caller, _ in stack if _get_module_name(caller).startswith(module_prefix))


def _get_module_name(caller: FrameType) -> str:
    return str(caller.f_globals.get("__name__", ""))
