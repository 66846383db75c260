import pytest

from feedframe.detector.training.shapes import paint_dataset
from tests.support.training_fixtures import CFG, run_small_training


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    """Contains small.cfg and the dataset shapes/, whose test split is deliberately unreadable."""
    directory = tmp_path_factory.mktemp("training")
    paint_dataset(directory / "shapes", {"train": 10, "val": 5, "test": 1})
    (directory / "shapes/test/images/0000.jpg").write_bytes(b"never opened")
    (directory / "shapes/test/labels/0000.txt").write_text("never opened")
    (directory / "small.cfg").write_text(CFG)
    return directory


@pytest.fixture(scope="session")
def uninterrupted_run(input_directory):
    return run_small_training(input_directory, input_directory / "uninterrupted")
