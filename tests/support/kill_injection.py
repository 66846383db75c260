"""Runs `feedframe`, with a checkpoint after every step, and SIGKILLs it at a specified point.

The first argument is empty, or `step:N` for before the Nth step, or `NAME:N` for halfway through the Nth
write of that file. Each process prints a digest of its parameters after each step.
"""

import hashlib
import itertools
import os
import signal
import sys
from pathlib import Path

from feedframe.cli import main
from feedframe.detector.training import training_loop
from feedframe.detector.training.trainer import Trainer


def run_with_kill_point(kill_point, arguments):
    kill_event, _, occurrence = kill_point.partition(":")
    event_counter, original_step, original_replace = itertools.count(1), Trainer.step, Path.replace

    def should_kill(event):
        return event == kill_event and next(event_counter) == int(occurrence)

    def step_or_kill(self, batch):
        if should_kill("step"):
            os.kill(os.getpid(), signal.SIGKILL)
        losses = original_step(self, batch)
        values = b"".join(parameter.detach().numpy().tobytes() for parameter in self.module.parameters())
        print(f"parameters {hashlib.sha256(values).hexdigest()} after loss {sum(losses)}", file=sys.stderr)
        return losses

    def replace_or_kill(self, target):
        if should_kill(Path(target).name):
            os.truncate(self, self.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return original_replace(self, target)

    Trainer.step, Path.replace, training_loop.CHECKPOINT_SECONDS = step_or_kill, replace_or_kill, 0
    return main(arguments)


if __name__ == "__main__":
    sys.exit(run_with_kill_point(sys.argv[1], sys.argv[2:]))
