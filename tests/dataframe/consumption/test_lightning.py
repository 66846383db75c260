import lightning
import pytest
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.dataframe.consumption.lightning_job import RecordingModule, fit
from tests.dataframe.consumption.trainer_fixtures import (
    LOADERS,
    ROW_COUNT,
    build_frame,
    describe_batch,
    get_expected_steps,
    get_rendezvous_variables,
    read_rank_results,
    start_rank,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def create_module(loader, has_validation=False):
    def create_validation_loader():
        return LOADERS[loader](DataFrame({"id": range(5)}).batch(2)) if has_validation else []

    return RecordingModule(lambda: LOADERS[loader](build_frame()), create_validation_loader)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("reload_interval", [0, 1])
def test_each_trainer_epoch_receives_that_epoch_of_the_frame(loader, reload_interval):
    frame = build_frame()
    next(iter(frame))
    module = RecordingModule(lambda: LOADERS[loader](frame))
    assert fit(module, reload_dataloaders_every_n_epochs=reload_interval) == get_expected_steps()


@pytest.mark.parametrize("loader", ["frame", "loader", "workers"])
@pytest.mark.parametrize(
    ("checkpoint_options", "options"),
    [
        ({"every_n_train_steps": 3}, {}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 3}),
        ({"every_n_train_steps": 2}, {"limit_train_batches": 4}),
        ({"save_on_train_epoch_end": True}, {"limit_train_batches": 4}),
        ({"every_n_train_steps": 3}, {"max_steps": 18}),
    ],
    ids=["step", "epoch", "validation", "limited step", "limited epoch", "max_steps"],
)
def test_resuming_from_each_checkpoint_continues_the_sequence(loader, checkpoint_options, options, tmp_path):
    expected = get_expected_steps(step_limit=options.get("limit_train_batches"))
    has_validation = "val_check_interval" in options
    assert (
        fit(create_module(loader, has_validation), tmp_path, checkpoint_options=checkpoint_options, **options)
        == expected
    )
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= 3
    for step_count in sorted(checkpoints)[:3]:
        resumed = fit(create_module(loader, has_validation), checkpoint=checkpoints[step_count], **options)
        assert resumed == expected[step_count:], step_count


def test_resuming_a_resumed_run_continues_the_sequence(tmp_path):
    fit(create_module("frame"), tmp_path, max_epochs=1)
    fit(create_module("frame"), tmp_path, tmp_path / "step=6.ckpt", max_epochs=2)
    assert fit(create_module("frame"), checkpoint=tmp_path / "step=12.ckpt") == get_expected_steps()[12:]


@pytest.mark.parametrize("loader", ["frame", "workers"])
def test_resuming_after_max_steps_continues_the_sequence(loader, tmp_path):
    """Lightning's epoch number is unreliable after such a stop, so only the batches are compared."""
    steps, checkpoint = [], None
    for max_steps in (3, 8, 18):
        module = create_module(loader)
        steps += fit(module, checkpoint=checkpoint, max_steps=max_steps, max_epochs=-1)
        module.trainer.save_checkpoint(checkpoint := tmp_path / f"{max_steps}.ckpt")
    assert [step[1:] for step in steps] == [step[1:] for step in get_expected_steps()]


def test_each_validation_run_receives_every_row():
    module = create_module("frame", has_validation=True)
    fit(module, num_sanity_val_steps=1)
    assert module.validation_ids == [0, 1] + [0, 1, 2, 3, 4] * 3


class CombinedModule(RecordingModule):
    def training_step(self, batches, batch_index):
        self.steps.append([describe_batch(self.current_epoch, batch) for batch in batches])
        return self.weight.sum()

    def predict_step(self, batch, batch_index):
        return describe_batch(0, batch)[1:]


@pytest.mark.parametrize("options", [{}, {"max_steps": 18}])
def test_a_shorter_training_frame_is_shuffled_again_in_each_cycle(options, tmp_path):
    def create_combined_module():
        return CombinedModule(lambda: [build_frame(), build_frame(batch_size=6)])

    steps = fit(create_combined_module(), tmp_path, checkpoint_options={"every_n_train_steps": 9}, **options)
    long_steps, short_steps = zip(*steps, strict=True)
    assert list(long_steps) == get_expected_steps()
    assert [step[:2] for step in short_steps] == [step[:2] for step in long_steps]
    cycles = [(*short_steps[index][2], *short_steps[index + 1][2]) for index in range(0, 18, 2)]
    assert len(set(cycles)) == 9
    assert all(sorted(cycle) == list(range(ROW_COUNT)) for cycle in cycles)
    assert fit(create_combined_module(), checkpoint=tmp_path / "step=9.ckpt", **options) == steps[9:]


def test_workers_of_a_cycled_loader_are_rejected():
    with pytest.raises(InputError, match="frames to Lightning directly"):
        fit(CombinedModule(lambda: [build_frame(), LOADERS["workers"](build_frame())]))


def test_each_prediction_takes_the_next_epoch():
    frame, trainer = build_frame(), lightning.Trainer(accelerator="cpu", barebones=True)
    predictions = [step for _ in range(3) for step in trainer.predict(CombinedModule(list), frame)]
    assert predictions == [step[1:] for step in get_expected_steps()]


def test_a_loader_that_batches_in_several_workers_is_rejected():
    dataset = DataFrame({"id": range(ROW_COUNT)}).to_dataset()
    with pytest.raises(InputError, match="batch_size=None"):
        fit(RecordingModule(lambda: DataLoader(dataset, batch_size=5, num_workers=2)))


def test_two_ranks_under_the_lightning_launcher(tmp_path):
    launcher = start_rank("tests.dataframe.consumption.lightning_job", tmp_path, get_rendezvous_variables())
    results = read_rank_results([launcher], tmp_path)
    for rank, result in enumerate(results):
        expected = get_expected_steps(rank, 2)
        for loader in ("frame", "loader", "workers"):
            assert result[loader] == expected
            assert result[f"{loader} resumed"] == expected[4:]
            assert "shard(equal=True)" in result[f"{loader} unsharded"]
    # The launcher's own process is not yet a rank when the script starts, but the processes it starts are.
    assert "train_dataloader()" in results[0]["early"]
    assert results[1]["early"] == get_expected_steps(1, 2)[:3]
