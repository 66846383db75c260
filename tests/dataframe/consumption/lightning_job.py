"""A Lightning module that records its batches. Run as a module, it trains on two ranks."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from feedframe.ops import InputError
from tests.dataframe.consumption.trainer_fixtures import EPOCH_COUNT, LOADERS, build_frame, describe_batch


class RecordingModule(lightning.LightningModule):
    def __init__(self, create_loader, create_validation_loader=list):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.create_loader, self.create_validation_loader = create_loader, create_validation_loader
        self.steps, self.validation_ids = [], []

    def train_dataloader(self):
        return self.create_loader()

    def val_dataloader(self):
        return self.create_validation_loader()

    def training_step(self, batch, batch_index):
        self.steps.append(describe_batch(self.current_epoch, batch))
        return self.weight.sum()

    def validation_step(self, batch, batch_index):
        self.validation_ids.extend(batch["id"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, directory=None, checkpoint=None, checkpoint_options=None, **options):
    callbacks = [ModelCheckpoint(directory, "{step}", save_top_k=-1, **checkpoint_options or {})] if directory else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(callbacks),
        callbacks=callbacks,
        **{"devices": 1, "max_epochs": EPOCH_COUNT} | options,
    )
    trainer.fit(module, ckpt_path=checkpoint)
    return module.steps


def build_sharded_frame():
    return build_frame(lambda frame: frame.shard(equal=True))


def get_error_message(create_loader):
    try:
        fit(RecordingModule(create_loader), devices=2, strategy="ddp")
    except InputError as error:
        return str(error)


def main(directory):
    early_frame, results = build_sharded_frame(), {}
    for name in ("frame", "loader", "workers"):

        def create_loader(name=name):
            return LOADERS[name](build_sharded_frame())

        options = {"devices": 2, "strategy": "ddp"}
        checkpoint_options = {"every_n_train_steps": 4}
        results[name] = fit(
            RecordingModule(create_loader), directory / name, checkpoint_options=checkpoint_options, **options
        )
        checkpoint = directory / name / "step=4.ckpt"
        results[f"{name} resumed"] = fit(RecordingModule(create_loader), checkpoint=checkpoint, **options)
        results[f"{name} unsharded"] = get_error_message(lambda name=name: LOADERS[name](build_frame()))
    try:
        results["early"] = [describe_batch(0, batch) for batch in early_frame]
    except InputError as error:
        results["early"] = str(error)
    (directory / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
