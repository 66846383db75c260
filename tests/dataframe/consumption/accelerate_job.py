"""An Accelerate training loop that records its batches. Run as a module, it is one of two ranks."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.dataframe.consumption.trainer_fixtures import EPOCH_COUNT, LOADERS, build_frame, describe_batch


def train(frame, loader_name, directory, resumed_step=0, steps_per_epoch=None):
    """Train, and save a checkpoint after each step. With `steps_per_epoch`, resume with `skip_first_batches`."""
    accelerator, steps = Accelerator(cpu=True), []
    loader = accelerator.prepare(LOADERS[loader_name](frame))
    if "workers" not in loader_name:
        accelerator.register_for_checkpointing(frame)
    if resumed_step:
        accelerator.load_state(directory / str(resumed_step))
    first_epoch, skip_count = divmod(resumed_step, steps_per_epoch or len(loader))
    for epoch in range(first_epoch, EPOCH_COUNT):
        active_loader = loader
        if steps_per_epoch:
            loader.set_epoch(epoch)
            active_loader = accelerator.skip_first_batches(loader, skip_count if epoch == first_epoch else 0)
        for batch in active_loader:
            steps.append(describe_batch(epoch, batch))
            if not resumed_step:
                accelerator.save_state(directory / str(len(steps)))
    accelerator.wait_for_everyone()
    return steps


def get_error_message(accelerator, loader):
    try:
        list(accelerator.prepare(loader))
    except InputError as error:
        return str(error)


def main(directory):
    def build_sharded_frame():
        return build_frame(lambda frame: frame.shard(equal=True))

    accelerator, results = Accelerator(cpu=True), {}
    for name, build in (("frame", build_sharded_frame), ("loader", build_frame)):
        results[name] = train(build(), name, directory / name)
        results[f"{name} resumed"] = [train(build(), name, directory / name, step) for step in (2, 3, 4)]
    uneven_loader = DataLoader(DataFrame({"id": range(5)}).batch(2).to_dataset(), batch_size=None)
    results["unsharded frame"] = get_error_message(accelerator, build_frame())
    results["sharded loader"] = get_error_message(accelerator, LOADERS["loader"](build_sharded_frame()))
    results["uneven loader"] = get_error_message(accelerator, uneven_loader)
    (directory / f"rank{accelerator.process_index}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
