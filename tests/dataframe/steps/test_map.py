import os
import time
import traceback
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame, RowError, to_source
from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_detection_frame, build_range_frame, read_epoch


@pytest.fixture
def image_frame(tmp_path):
    return build_detection_frame(tmp_path).read_image("path")


@pytest.mark.parametrize("batched", [False, True])
def test_map_returns_several_columns(batched):
    frame = build_range_frame(100).map(lambda x: (x // 7, x % 7), "x", into=["high", "low"], batched=batched)
    assert [(row["high"], row["low"]) for row in frame] == [divmod(x, 7) for x in range(100)]
    with pytest.raises(RowError, match="names 3 columns"):
        build_range_frame(1).map(lambda x: (x, x), "x", into=["a", "b", "c"], batched=batched)[0]


def test_batched_map_receives_arrays_and_lists_and_reports_the_failing_row():
    def compute_reciprocals(x, names):
        assert isinstance(names, list) and x.shape == (len(names),)
        return [1 / int(value - 13) for value in x]

    frame = DataFrame({"x": range(20), "name": ["a"] * 20})
    with pytest.raises(RowError, match="row 13: ZeroDivisionError"):
        list(frame.map(compute_reciprocals, "x", "name", batched=True))
    with pytest.raises(InputError, match="must return as many values"):
        list(frame.map(np.sum, "x", batched=True))


def test_a_batched_random_function_does_not_depend_on_the_batch_size():
    frame = build_range_frame(20).map(lambda x, generator: generator.random(len(x)), "x", batched=True, random=True)
    assert read_epoch(frame.batch(3).epoch(0)) == read_epoch(frame.batch(16).epoch(0))


def test_chunks_grow_for_small_rows_but_not_for_large_ones():
    def measure_max_chunk_size(row_bytes):
        sizes = []
        frame = build_range_frame(600).options(workers=0)
        create_rows = lambda x: sizes.append(len(x)) or np.broadcast_to(np.uint8(0), (len(x), row_bytes))  # noqa: E731
        assert sum(1 for _ in frame.map(create_rows, "x", batched=True)) == 600
        return max(sizes)

    assert measure_max_chunk_size(1) > 256
    assert measure_max_chunk_size(1 << 20) == 8


def test_map_on_batches_gets_tensors_and_keeps_the_layout():
    stack = np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3)
    frame = DataFrame({"image": stack}).batch(2, "NHWC").map(lambda images: images.flip(2), "image")
    assert frame.plan.get_column("image").layout == "NHWC"
    assert torch.equal(frame[0]["image"], torch.from_numpy(stack[:, :, ::-1].copy()))


@pytest.mark.parametrize("invert", [lambda image: 255 - image, lambda image: Image.fromarray(255 - image)])
def test_keeps_geometry_preserves_annotations(image_frame, invert):
    frame = image_frame.letterbox("image", (10, 20)).map(invert, "image", keeps_geometry=True)
    row = frame.letterbox("image", (40, 80))[0]
    assert row["image"][20, 40].tolist() == [55, 155, 255]
    assert row["boxes"][0].tolist() == [8, 4, 24, 20]
    assert to_source(row["boxes"], row)[0].tolist() == [4, 2, 12, 10]


def test_returned_annotations_are_bound_to_the_returned_image(image_frame):
    def crop_left_half(image, boxes, labels):
        return image[:, :20], [tuple(boxes[0])], labels[:1].tolist()

    names = ["image", "boxes", "labels"]
    frame = image_frame.drop("area").letterbox("image", (20, 40)).map(crop_left_half, *names, into=names)
    with pytest.raises(InputError, match="have no source transform"):
        to_source(frame[0]["boxes"], frame[0])
    batch = frame.letterbox("image", 40).batch(2)[0]
    assert batch["boxes"][1].tolist() == [[8, 4, 24, 20]]
    assert batch["labels"][1].tolist() == [0]


def test_map_rejects_results_that_misalign_annotations(image_frame):
    with pytest.raises(InputError, match=r"would leave \['boxes'\]"):
        image_frame.map(np.fliplr, "image")
    with pytest.raises(RowError, match=r"an image of \(20, 40\) became \(5, 40, 3\)"):
        image_frame.map(lambda image: image[:5], "image", keeps_geometry=True)[0]
    with pytest.raises(RowError, match="'boxes' has 1 objects, but 'labels' has 2"):
        image_frame.map(lambda boxes: boxes[:1], "boxes")[0]


def test_annotations_remain_bound_to_a_renamed_image(image_frame):
    frame = image_frame.rename({"image": "renamed"}, boxes="xyxy").letterbox("renamed", (10, 20))
    assert frame[0]["xyxy"][0].tolist() == [2, 1, 6, 5]
    with pytest.raises(InputError, match="two columns the name 'labels'"):
        image_frame.rename(boxes="labels")
    assert DataFrame({"a": [1], "b": [2]}).rename(a="b", b="a")[0] == {"b": 1, "a": 2}


def test_projection_rejects_boxes_with_only_a_transformed_copy(image_frame):
    frame = image_frame.letterbox("image", 16, into="view").rename(image="renamed")
    for call in lambda: frame.drop("renamed"), lambda: frame.select("view", "boxes"):
        with pytest.raises(InputError, match=r"\['boxes'\] belong to 'renamed' and do not fit 'view'"):
            call()
    assert frame.select("view", "labels").columns == ["view", "labels"]


def test_processes_run_lambdas_and_change_no_value():
    offset = 3
    frame = (
        add_noise_column(build_range_frame(100))
        .map(lambda x: (x + offset, os.getpid()), "x", into=["x", "process"])
        .epoch(0)
    )
    remote = frame.options(processes=2).batch(16)
    assert read_epoch(remote) == list(range(3, 103))
    assert read_epoch(remote, "noise") == read_epoch(frame, "noise")
    assert os.getpid() not in read_epoch(remote, "process")
    with pytest.raises(RowError, match="row 7: ZeroDivisionError"):
        list(build_range_frame(9).map(lambda x: 1 / int(x - 7), "x").options(processes=2))


@pytest.mark.parametrize("processes", [0, 1])
def test_stop_iteration_from_a_function_is_an_error_with_its_traceback(processes):
    def find_first_match(x):
        return next(iter(range(x, 13)))

    with pytest.raises(RowError, match="row 13: StopIteration") as error_info:
        list(DataFrame({"x": range(20)}).map(find_first_match, "x").options(processes=processes))
    assert "in find_first_match" in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_map_batches_keeps_its_traceback(workers):
    def find_first_match(batch):
        return next(iter(()))

    with pytest.raises(RuntimeError) as error_info:
        list(build_range_frame(20).map_batches(find_first_match, "x", into="y", size=4).options(workers=workers))
    assert "in find_first_match" in "".join(traceback.format_exception(error_info.value))


def test_slow_calls_in_a_process_preserve_order_and_row_indices():
    def invert_slowly(x):
        time.sleep(0.15)
        return 1 / int(x - 6)

    frame = build_range_frame(8).map(invert_slowly, "x").options(processes=1, workers=0)
    assert read_epoch(frame.take(6)) == [1 / (x - 6) for x in range(6)]
    with pytest.raises(RowError, match="row 6: ZeroDivisionError"):
        list(frame)


def get_modes(_):
    return (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), str((torch.eye(2) @ torch.eye(2)).dtype))


class ModesDataset:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": get_modes(index)}


@pytest.mark.parametrize(
    "frame",
    [
        build_range_frame(40).map(get_modes, "x"),
        build_range_frame(80).reduce(get_modes, 2),
        build_range_frame(40).map_batches(lambda batch: list(map(get_modes, batch["x"])), "x", into="x", size=4),
        DataFrame.from_dataset(ModesDataset()),
    ],
    ids=["map", "reduce", "map_batches", "from_dataset"],
)
def test_functions_run_under_the_torch_modes_of_the_consumer(frame):
    frame = frame.options(workers=2)
    for context, expected in [
        (torch.no_grad(), (False, False, "torch.float32")),
        (torch.inference_mode(), (False, True, "torch.float32")),
        (torch.autocast("cpu", torch.bfloat16), (True, False, "torch.bfloat16")),
        (nullcontext(), (True, False, "torch.float32")),
    ]:
        with context:
            assert {row["x"] for row in frame} == set(frame.column("x")) == {expected}


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"processes": 1}])
def test_torch_modes_are_those_at_the_first_row_for_any_options(options):
    frame = build_range_frame(100).map(lambda _: torch.is_grad_enabled(), "x").batch(20).options(**options)
    batches = iter(frame)
    with torch.no_grad():
        first_batch = next(batches)
    assert [batch["x"].any().item() for batch in (first_batch, *batches)] == [False] * 5
    assert torch.is_grad_enabled()
    assert all(batch["x"].all() for batch in frame)


def test_batch_dtype_depends_only_on_the_values_in_the_batch():
    frame = DataFrame({"x": range(400)}).map(lambda x: 0.5 if x == 399 else int(x), "x").batch(4)
    assert [batch["x"].dtype for batch in frame] == [torch.int64] * 99 + [torch.float64]
