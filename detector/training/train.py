"""The training entry point, from a labeled dataset to a saved model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.state.profiler import Profile
from feedframe.detector import ranks
from feedframe.detector.class_replacement import replace_classes
from feedframe.detector.detector import Detector
from feedframe.detector.evaluation.report import Report
from feedframe.detector.models.loader import Model, load_model
from feedframe.detector.training import run_directory
from feedframe.detector.training.anchors import fit_anchors
from feedframe.detector.training.config import TrainingConfig
from feedframe.detector.training.data_pipeline import DIGEST_LENGTH, Splits, compute_box_sizes, open_splits
from feedframe.detector.training.history import EpochMetrics, find_best_epoch
from feedframe.detector.training.initial_model import (
    compute_model_digest,
    create_random_model,
    restore_run_settings,
)
from feedframe.detector.training.training_loop import TrainingLoop
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.log import logger
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.distributed import get_local_world_size
from feedframe.ops.runtime.thread_pool import get_default_thread_count
from feedframe.ops.validation import require_integer


@dataclass(frozen=True)
class Run:
    """The result of `train`."""

    path: Path
    """The model file of the epoch with the highest validation AP."""
    detector: Detector
    """The model at `path`, loaded."""
    report: Report
    """The evaluation of `detector` on the validation images."""
    history: tuple[EpochMetrics, ...] = field(repr=False)
    """The losses and validation AP of each epoch."""
    profile: Profile = field(repr=False)
    """The data loader's time per stage in this call, and the time that training waited for batches."""


def train(
    dataset: StrPath | DataFrame,
    weights: StrPath | None = None,
    *,
    out: StrPath,
    validation: DataFrame | None = None,
    images: StrPath | None = None,
    split: str | None = None,
    cfg: StrPath | None = None,
    names: StrPath | Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    mask: Sequence[int] | None = None,
    scratch: bool = False,
    epochs: int = TrainingConfig.epochs,
    batch_size: int = TrainingConfig.batch_size,
    learning_rate: float = TrainingConfig.learning_rate,
    flip: bool = True,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = False,
    **dataset_options: Unpack[DatasetOptions],
) -> Run:
    """Fine-tune a detector, or train one from scratch, and save the best model as `best.gguf` in `out`.

    Repeating an interrupted call resumes the run. Under torchrun, every rank must make the same call.

    Args:
        dataset: A path for `DataFrame.from_annotations`, or a frame that it returned.
        weights: The initial model. By default, the pretrained YOLOv3-tiny.
        out: The output directory. It must be new or empty, or contain a run with the same arguments.
        validation: The validation frame. By default, the dataset's validation split, or else held-out images.
        images: The image directory of `dataset`, as in `from_annotations`.
        split: The training split of `dataset`. By default it is detected from the split names.
        cfg: The darknet cfg file, as in `Detector.load`.
        names: The class names of `weights`, as in `Detector.load`.
        size: The network input size, as in `Detector.load`.
        mask: The anchor mask, as in `Detector.load`.
        scratch: If True, start from random weights.
        epochs: The number of epochs.
        batch_size: The number of images per step on each rank. At least 2.
        learning_rate: The peak learning rate.
        flip: Whether to augment with random horizontal flips.
        seed: The seed for initialization, the held-out images, shuffling and augmentation.
        device: The device to train on. "auto" selects a GPU if one is available.
        threads: The number of CPU threads. By default, this process's share of the cores.
        progress: Whether to show a progress bar.
        **dataset_options: Options for `from_annotations`, such as `size_mismatch` and `exif`.

    Returns:
        The best model, its validation report and the metrics of each epoch.

    Raises:
        InputError: If an argument or the dataset is invalid, `out` is locked or contains other files or another
            run, or the loss is not finite.

    Example:
        >>> train("rubiks", "yolov3-tiny.weights", out="run").detector.detect("cube.jpg")
    """
    config, out = TrainingConfig(epochs, batch_size, learning_rate, flip, seed), Path(out)
    threads = get_default_thread_count() if threads is None else require_integer("threads", threads)
    if scratch and (weights or names or mask):
        raise InputError("training from scratch takes no weights, names or mask; omit them or pass scratch=False")
    with ranks.joined(device) as torch_device, _configure_rank(threads), ExitStack() as exit_stack:
        if torch_device.type == "cuda" and get_local_world_size() > torch.cuda.device_count():
            raise InputError("training needs a GPU for each rank; lower --nproc-per-node, or use the device 'cpu'")
        description_path = out / run_directory.DESCRIPTION_FILE
        previous_run = ranks.broadcast_object(run_directory.read_marker(description_path) if ranks.is_first() else None)
        splits = open_splits(dataset, validation, images, split, seed, previous_run, **dataset_options)
        if scratch:
            model = create_random_model(cfg, size, splits.classes, seed)
        else:
            model = replace_classes(load_model(weights, cfg, names, size, mask, partial=True), splits.classes, seed)
        model = restore_run_settings(model, previous_run)
        description = _describe_run(model, splits, config)
        description = _match_global_batch(description, previous_run, out)
        if ranks.is_first():
            exit_stack.enter_context(run_directory.lock_run_directory(out, description_path.name, description))
        box_sizes = compute_box_sizes(splits.train, model.network.input[1:], model.resize_mode)
        model = replace(model, network=fit_anchors(model.network, box_sizes))
        loop = TrainingLoop(model, splits, config, out, torch_device, threads)
        with loop.batches.profiling() as profile:
            loop.run(progress)
        best_path = out / run_directory.BEST_MODEL_FILE
        best_model = ranks.broadcast_object(load_model(best_path) if ranks.is_first() else model)
        detector = Detector(best_model, device=torch_device, threads=threads)
        report = detector.evaluate(splits.validation.shard())
        logger.info("The best model is that of epoch %d: %s", find_best_epoch(loop.history).epoch, best_path)
        return Run(best_path, detector, report, tuple(loop.history), profile)


def _describe_run(model: Model, splits: Splits, config: TrainingConfig) -> dict[str, Any]:
    """Return the contents of run.json: all inputs that determine the result. They must be equal on all ranks."""
    description = {
        **asdict(config),
        "size": list(model.network.input[1:]),
        "ranks": ranks.get_group_size(),
        "starting_model": compute_model_digest(model)[:DIGEST_LENGTH],
        **splits.describe(),
    }
    descriptions = ranks.all_gather_object(description)
    mismatched_keys = [key for key in description if any(other[key] != description[key] for other in descriptions)]
    if mismatched_keys:
        raise InputError(f"the ranks differ in {', '.join(mismatched_keys)}; give each the same command and files")
    return description


def _match_global_batch(description: dict[str, Any], previous_run: dict[str, Any] | None, out: Path) -> dict[str, Any]:
    """Let a run resume on another number of ranks if it keeps the images per step, and thereby its schedule."""
    previous: dict[str, Any] = {key: (previous_run or {}).get(key) for key in ("ranks", "batch_size")}
    if previous["ranks"] == description["ranks"] or not all(isinstance(value, int) for value in previous.values()):
        return description
    global_batch_size = previous["ranks"] * previous["batch_size"]
    if description["ranks"] * description["batch_size"] != global_batch_size:
        raise InputError(
            f"{out} contains another run (ranks was {previous['ranks']}, is {description['ranks']}). To resume it, "
            f"choose batch_size so that ranks times batch_size is {global_batch_size}"
        )
    return description | previous


@contextmanager
def _configure_rank(thread_count: int) -> Iterator[None]:
    """Limit torch to `thread_count` threads, enable gradients, and log only errors on ranks other than 0."""
    previous_thread_count, previous_level = torch.get_num_threads(), logger.level
    torch.set_num_threads(thread_count)
    if not ranks.is_first():
        logger.setLevel(logging.ERROR)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        logger.setLevel(previous_level)
