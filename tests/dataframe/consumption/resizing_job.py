"""Under torchrun, trains with a plain loop, Accelerate and Lightning, and resumes their checkpoints if they exist."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator

from tests.dataframe.consumption.lightning_job import RecordingModule, fit
from tests.support.block_sources import create_block_frame

ROW_COUNT = 36
BATCH_SIZE = 2
FIRST_JOB_STEP_COUNT = 3


def build_frame():
    frame = create_block_frame([3] * (ROW_COUNT // 3)).shuffle(window_bytes=900).shard(equal=True)
    return frame.select("id").map(torch.tensor, "id", into="image").batch(BATCH_SIZE)


def read_ids(frame, is_resuming):
    return [batch["id"].tolist() for batch in islice(frame, None if is_resuming else FIRST_JOB_STEP_COUNT)]


def main(directory, is_resuming):
    accelerator, plain_frame, registered_frame = Accelerator(cpu=True), build_frame(), build_frame()
    accelerator.register_for_checkpointing(registered_frame)
    if is_resuming:
        plain_frame.load_state_dict(json.loads((directory / "state.json").read_text()))
        accelerator.load_state(directory / "accelerate")
    results = {"plain": read_ids(plain_frame, is_resuming), "accelerate": read_ids(registered_frame, is_resuming)}
    options = {"devices": accelerator.num_processes, "strategy": "ddp", "max_epochs": 2}
    if is_resuming:
        checkpoint = directory / f"step={FIRST_JOB_STEP_COUNT}.ckpt"
        steps = fit(RecordingModule(build_frame), checkpoint=checkpoint, **options)
    else:
        accelerator.save_state(directory / "accelerate")
        if accelerator.process_index == 1:
            (directory / "state.json").write_text(json.dumps(plain_frame.state_dict()))
        checkpoint_options = {"every_n_train_steps": FIRST_JOB_STEP_COUNT}
        steps = fit(RecordingModule(build_frame), directory, checkpoint_options=checkpoint_options, **options)
        steps = steps[:FIRST_JOB_STEP_COUNT]
    results["lightning"] = [ids for epoch, _, ids in steps if epoch == 0]
    (directory / f"rank{accelerator.process_index}of{accelerator.num_processes}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), is_resuming=sys.argv[2] == "resume")
