"""Seeded pipelines produce the values that release 0.1.0 computed."""

import numpy as np
import pytest

from tests.release.pipelines import FIXTURES, PIPELINE_NAMES, compute_columns


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_seeded_pipeline_matches_release(name):
    with np.load(FIXTURES / "pipelines.npz") as archive:
        prefix = f"{name}/"
        expected = {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}
    actual = compute_columns(name)
    assert list(actual) == list(expected)
    for column, values in expected.items():
        if column.startswith("image"):
            # Rounding depends on the instruction set, so pixels may differ by one level of 255.
            level = 1 if values.dtype == np.uint8 else 1 / 255
            np.testing.assert_allclose(actual[column], values, rtol=0, atol=level, err_msg=column, strict=True)
        else:
            np.testing.assert_array_equal(actual[column], values, err_msg=column, strict=True)
