"""The epoch loop: training, validation, checkpointing and resuming."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from feedframe.detector import ranks
from feedframe.detector.detector import Detector
from feedframe.detector.models.loader import Model
from feedframe.detector.models.writer import save_model
from feedframe.detector.training import run_directory
from feedframe.detector.training.config import TrainingConfig
from feedframe.detector.training.data_pipeline import Splits, build_training_frame
from feedframe.detector.training.history import EpochMetrics, draw_curves, find_best_epoch, write_metrics
from feedframe.detector.training.run_directory import read_checkpoint, write_checkpoint
from feedframe.detector.training.trainer import Trainer
from feedframe.ops.log import logger

CHECKPOINT_SECONDS = 300.0
"""The interval between checkpoints within an epoch."""
_THREADS_PER_LOADER = 8
"""The number of training threads per data loader thread when the device is the CPU."""


class TrainingLoop:
    """Runs on every rank. Only rank 0 accesses `directory`, so the ranks need no shared file system."""

    def __init__(
        self,
        model: Model,
        splits: Splits,
        config: TrainingConfig,
        directory: Path,
        device: torch.device,
        thread_count: int,
    ) -> None:
        self._model, self._splits, self._config, self._directory = model, splits, config, directory
        self._device, self._thread_count = device, thread_count
        self.batches = (
            build_training_frame(splits.train, model.network.input[1:], model.resize_mode, config)
            .batch(config.batch_size, layout="NHWC", last="drop")
            .copy_to_gpu(device, columns="image")
            .options(workers=math.ceil(thread_count / _THREADS_PER_LOADER) if device.type == "cpu" else thread_count)
        )
        self.history: list[EpochMetrics] = []
        self._losses: list[list[float]] = []
        """The loss components of each completed step of the current epoch."""

    def run(self, progress: bool) -> None:
        epoch_count = self._config.epochs
        checkpoint = ranks.broadcast_object(read_checkpoint(self._directory) if ranks.is_first() else None)
        if checkpoint:
            self.history = [EpochMetrics(*values) for values in checkpoint["history"]]
            self._losses = checkpoint["losses"]
        if len(self.history) == epoch_count:
            logger.info("The run in %s has already finished", self._directory)
            return
        trainer = Trainer(self._model, self._device, self._config.learning_rate, epoch_count * len(self.batches))
        self.batches.set_epoch(0)
        self._log_start(trainer)
        if checkpoint:
            trainer.load_state_dict(checkpoint["learner"])
            self.batches.load_state_dict(checkpoint["data"])
            logger.info("Resuming at step %d of epoch %d", len(self._losses) + 1, len(self.history) + 1)
        del checkpoint
        while len(self.history) < epoch_count:
            start_time = time.monotonic()
            self._train_epoch(trainer, progress)
            self._finish_epoch(trainer)
            self._log_epoch(time.monotonic() - start_time)

    def _log_start(self, trainer: Trainer) -> None:
        logger.info(
            "Training on %d images at %dx%d and validating on %d: %d steps per epoch, in %s on %s",
            len(self._splits.train),
            *self._model.network.input[1:],
            len(self._splits.validation),
            len(self.batches),
            str(trainer.dtype).removeprefix("torch."),
            self._device.type + (f" with {ranks.get_group_size()} ranks" if ranks.get_group_size() > 1 else ""),
        )

    def _train_epoch(self, trainer: Trainer, progress: bool) -> None:
        checkpoint_time = time.monotonic()
        with tqdm(
            desc=f"Epoch {len(self.history) + 1}/{self._config.epochs}",
            initial=len(self._losses),
            total=len(self.batches),
            unit="step",
            leave=False,
            disable=None if progress and ranks.is_first() else True,
        ) as progress_bar:
            for batch in self.batches:
                self._losses.append(trainer.step(batch))
                progress_bar.set_postfix(loss=sum(self._losses[-1]), refresh=False)
                progress_bar.update()
                # After an epoch's last step the frame state is in the next epoch, but validation has not run.
                is_last_step = len(self._losses) == len(self.batches)
                if ranks.is_first() and time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS and not is_last_step:
                    self._save_checkpoint(trainer)
                    checkpoint_time = time.monotonic()

    def _finish_epoch(self, trainer: Trainer) -> None:
        model = replace(self._model, weights=trainer.get_averaged_weights(), files=())
        detector = Detector(model, device=self._device, threads=self._thread_count)
        report = detector.evaluate(self._splits.validation.shard())
        box, objectness, classes = np.mean(self._losses, axis=0).tolist()
        self.history.append(EpochMetrics(len(self.history) + 1, box, objectness, classes, report.ap, report.ap50))
        self._losses = []
        if not ranks.is_first():
            return
        if find_best_epoch(self.history) == self.history[-1]:
            save_model(model, self._directory / run_directory.BEST_MODEL_FILE)
        if is_finished := len(self.history) == self._config.epochs:
            save_model(model, self._directory / run_directory.LAST_MODEL_FILE)
        write_metrics(self._directory / run_directory.METRICS_FILE, self.history)
        draw_curves(self._directory / run_directory.CURVES_FILE, self.history, self._config.epochs)
        # Save the checkpoint last, so that resuming after a crash rewrites the files above.
        self._save_checkpoint(None if is_finished else trainer)

    def _save_checkpoint(self, trainer: Trainer | None) -> None:
        state = {
            "history": [list(epoch) for epoch in self.history],
            "losses": self._losses,
            "data": self.batches.state_dict(),
            "learner": trainer and trainer.state_dict(),
        }
        write_checkpoint(self._directory, state)

    def _log_epoch(self, seconds: float) -> None:
        latest, epoch_count = self.history[-1], self._config.epochs
        suffix = "  best" if find_best_epoch(self.history) == latest else ""
        epoch_text = f"{latest.epoch:>{len(str(epoch_count))}}/{epoch_count}"
        message = "Epoch %s  loss %6.3f  AP %.3f  AP50 %.3f  %.0f s%s"
        logger.info(message, epoch_text, latest.loss, latest.ap, latest.ap50, seconds, suffix)
