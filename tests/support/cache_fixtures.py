"""Images and assertions that the tests of the image cache share."""

import os
import subprocess
import sys

import numpy as np

SIZES = [(301, 403), (90, 70), (260, 333), (40, 50), (150, 97), (333, 190)]
VERIFIED_ROW_COUNT = 4


def create_noise_image(seed, size):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def read_images(frame):
    return [row["image"] for row in frame]


def assert_arrays_equal(actual, expected):
    assert len(actual) == len(expected)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def run_in_subprocess(paths, code, **environment):
    preamble = f"import os\nfrom feedframe.dataframe import DataFrame\nframe = DataFrame({{'path': {paths}}})\n"
    command = [sys.executable, "-c", preamble + code]
    return subprocess.run(command, env=os.environ | environment, check=False, timeout=300).returncode
