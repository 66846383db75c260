"""A network and a dataset small enough to train in seconds."""

import json
import os
import subprocess
import sys

from feedframe.detector import train

CFG = """\
[net]
width=64
height=64
{blocks}
[convolutional]
filters=12
size=1
activation=linear
[yolo]
mask=0,1
anchors=14,14, 24,24
num=2
classes=1
""".format(
    blocks="\n".join(
        f"[convolutional]\nbatch_normalize=1\nfilters={filters}\nsize=3\nstride={stride}\npad=1\nactivation=leaky"
        for filters, stride in [(8, 2), (16, 2), (32, 2), (32, 1)]
    )
)
TRAINING_OPTIONS = {"scratch": True, "epochs": 2, "batch_size": 2, "threads": 1}
OUTPUT_FILES = ("best.gguf", "last.gguf", "metrics.csv", "curves.png")


def run_small_training(input_directory, output_directory, dataset=None, **options):
    dataset = input_directory / "shapes" if dataset is None else dataset
    return train(dataset, out=output_directory, **{"cfg": input_directory / "small.cfg", **TRAINING_OPTIONS, **options})


def read_run_outputs(output_directory):
    return {name: (output_directory / name).read_bytes() for name in OUTPUT_FILES}


def start_training_process(input_directory, output_directory, kill_point="", **environment):
    """Start the small training run in a subprocess. See kill_injection.py for the format of `kill_point`."""
    options = ["--scratch", "--epochs=2", "--batch-size=2", "--threads=1", "--json"]
    arguments = [
        "train",
        input_directory / "shapes",
        "--cfg",
        input_directory / "small.cfg",
        "--out",
        output_directory,
        *options,
    ]
    return subprocess.Popen(
        [sys.executable, "-m", "tests.support.kill_injection", kill_point, *arguments],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_result(process):
    """Return the exit code, the parsed JSON metrics if any were printed, and stderr."""
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    return process.returncode, stdout and json.loads(stdout), stderr
