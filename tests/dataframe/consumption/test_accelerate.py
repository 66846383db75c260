import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader

from feedframe.ops import InputError
from tests.dataframe.consumption.accelerate_job import train
from tests.dataframe.consumption.trainer_fixtures import (
    build_frame,
    get_expected_steps,
    get_rendezvous_variables,
    read_rank_results,
    start_rank,
)
from tests.support.frame_fixtures import build_detection_frame

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("loader", "steps_per_epoch"), [("frame", None), ("loader", None), ("loader", 6), ("workers", 6)]
)
def test_resuming_continues_the_sequence(loader, steps_per_epoch, tmp_path):
    expected = get_expected_steps()
    assert train(build_frame(), loader, tmp_path, 0, steps_per_epoch) == expected
    for step_count in (1, 5, 6, 8):
        assert train(build_frame(), loader, tmp_path, step_count, steps_per_epoch) == expected[step_count:]


def test_a_prepared_loader_of_per_object_columns_is_rejected(tmp_path):
    loader = DataLoader(build_detection_frame(tmp_path).drop("path").batch(1).to_dataset(), batch_size=None)
    with pytest.raises(InputError, match=r"truncate.*boxes"):
        list(Accelerator(cpu=True).prepare(loader))


def test_two_ranks_receive_disjoint_batches_and_resume(tmp_path):
    variables = get_rendezvous_variables() | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = [
        start_rank(
            "tests.dataframe.consumption.accelerate_job", tmp_path, variables | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in ("0", "1")
    ]
    for rank, result in enumerate(read_rank_results(processes, tmp_path)):
        # A frame is sharded by row, and Accelerate's loader by batch.
        for name, expected in (("frame", get_expected_steps(rank, 2)), ("loader", get_expected_steps()[rank::2])):
            assert result[name] == expected
            assert result[f"{name} resumed"] == [expected[2:], expected[3:], expected[4:]]
        assert "would receive every row" in result["unsharded frame"]
        assert "would drop rows" in result["sharded loader"]
        assert "would repeat rows" in result["uneven loader"]
