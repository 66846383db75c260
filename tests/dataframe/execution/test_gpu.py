import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame, to_source
from feedframe.ops.errors import InputError
from feedframe.ops.runtime import gpu
from tests.support.cuda_simulation import (
    NEEDS_CUDA,
    get_storage_address,
    parametrize_gpu,
    queue_slow_work,
    simulate_gpu,
    use_as_gpu,
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = np.random.default_rng(0).integers(0, 256, (22, 40, 48, 3), np.uint8)


@pytest.fixture
def frame():
    tokens = [np.arange(row % 4) + row for row in range(len(PIXELS))]
    columns = {"image": PIXELS, "row": np.arange(len(PIXELS)), "tokens": tokens, "name": list("ab" * 11)}
    return DataFrame(columns).options(workers=2)


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@parametrize_gpu
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"processes": 2}], ids=str)
def test_retained_device_batches_preserve_their_values(frame, device, options):
    with use_as_gpu(device):
        on_device = frame.options(**options).batch(4, "NHWC", ragged="tokens").copy_to_gpu(device)
        batches, last_batch = list(on_device), on_device[-1]
    assert_tensors_equal(torch.cat([batch["image"] for batch in batches]), torch.from_numpy(PIXELS))
    tokens = [tensor for batch in batches for tensor in batch["tokens"]]
    assert [tensor.tolist() for tensor in tokens] == [list(range(row, row + row % 4)) for row in range(22)]
    assert (last_batch["row"].tolist(), last_batch["name"]) == ([20, 21], ["a", "b"])
    assert {tensor.device.type for tensor in (*tokens, last_batch["image"], last_batch["row"])} == {device}


@parametrize_gpu
@pytest.mark.parametrize("has_later_step", [False, True])
def test_slow_consumer_on_a_separate_stream_reads_correct_batches(frame, device, has_later_step):
    with use_as_gpu(device):
        on_device = frame.select("image").batch(2, "NHWC").copy_to_gpu(device)
        on_device = on_device.map(torch.clone, "image") if has_later_step else on_device
        consumer_stream, images = gpu.cuda.Stream(torch.device(device)), []
        with gpu.run_on_stream(consumer_stream):
            for batch in on_device:
                queue_slow_work(device)
                images.append(batch["image"].clone())
    assert_tensors_equal(torch.cat(images), torch.from_numpy(PIXELS))


def test_workers_copy_pinned_memory_on_a_side_stream_and_consumer_records_usage(frame):
    with simulate_gpu() as cuda:
        on_device = frame.options(prefetch=2).batch(4, ragged="tokens").copy_to_gpu("cpu").map(torch.neg, "row")
        consumer_stream = cuda.Stream("cpu")
        with cuda.stream(consumer_stream):
            batches = list(on_device)
    assert [pinned for _, shape, pinned, _ in cuda.copies if len(shape) == 4] == [True] * 6
    assert len(cuda.copies) == 3 * 6  # The token tensors of a batch share one copy.
    assert not {stream for *_, stream in cuda.copies} & {cuda.default, consumer_stream}
    assert threading.current_thread() not in cuda.waits
    assert consumer_stream.awaited == [cuda.default] * 6
    for batch in batches:
        assert {
            (get_storage_address(tensor), consumer_stream)
            for tensor in (batch["image"], batch["row"], *batch["tokens"])
        } <= cuda.claims


def test_simulation_detects_a_buffer_released_before_its_copy(frame):
    with simulate_gpu() as cuda:
        cuda.synchronize = lambda: None
        batch = frame.select("image").batch(4, "NHWC").copy_to_gpu("cpu")[0]
        cuda.finish_copies()
    assert batch["image"].unique().numel() == 1


def test_only_the_copied_columns_are_pinned(frame):
    with simulate_gpu() as cuda:
        frame.select("image", "row").batch(4).copy_to_gpu("cpu", columns="row")[0]
    assert not cuda.pinned


def add_crop_and_flip(frame):
    return frame.random_crop("image", 32).random_flip("image")


PLANS = {
    "normalized crops": lambda frame: add_crop_and_flip(frame).normalize("image", MEAN, STD).batch(8),
    "channels last": lambda frame: frame.normalize("image", MEAN, STD).batch(8, "NHWC", dtype="float16"),
    "groups": lambda frame: add_crop_and_flip(frame).normalize("image", MEAN, STD).combine(4, 2, dtype="bfloat16"),
    "float32 letterbox": lambda frame: frame.letterbox("image", 37).batch(8, dtype="float32"),
    "resampled": lambda frame: frame.resize("image", 31).normalize("image", MEAN, STD).batch(8),
    "color jitter": lambda frame: frame.color_jitter("image", brightness=0.4).normalize("image").batch(8),
    "two consumers": lambda frame: frame.normalize("image").batch(8).map(torch.neg, "image", into="other"),
}


@parametrize_gpu
@pytest.mark.parametrize("name", PLANS)
def test_transfer_preserves_values(frame, device, name):
    batched = PLANS[name](frame.select("image")).epoch(0)
    expected = list(batched)
    with use_as_gpu(device):
        assert_tensors_equal(list(batched.copy_to_gpu(device)), expected)


@parametrize_gpu
def test_transfer_supports_nested_values_groups_and_later_steps(frame, device):
    with use_as_gpu(device):
        groups = frame.combine(3, 2, ragged="tokens").copy_to_gpu([device, "cpu"])[0]
        nested = frame.select("row").batch(2).map(lambda row: {"a": (row, [row.max(0)])}, "row")
        inner = nested.copy_to_gpu(device)[1]["row"]["a"][1][0]
        normalized = frame.select("image").letterbox("image", 96).batch(2).copy_to_gpu(device).normalize("image", 0.5)
        batch, row_column = normalized[0], frame.select("row").batch(11).copy_to_gpu(device).column("row")
    assert [(tensor.device.type, tensor.tolist()) for tensor in groups["row"]] == [
        (device, [0, 1, 2]),
        ("cpu", [3, 4, 5]),
    ]
    assert groups["tokens"][1][0].tolist() == [3, 4, 5]
    assert (inner.values.item(), inner.values.device.type) == (3, device)
    assert batch["image"][0, 0, 0, 0].item() == pytest.approx(0, abs=0.003)  # The gray padding.
    boxes = torch.tensor([[[0.0, 8, 96, 88]]] * 2, device=device)
    assert to_source(boxes, batch)[0].tolist() == [[0, 0, 48, 40]]
    assert torch.cat(row_column).tolist() == list(range(22))


@pytest.mark.parametrize("device", [pytest.param(None, marks=NEEDS_CUDA)])
def test_the_default_is_the_current_gpu(frame, device):
    assert frame.select("row").batch(2).copy_to_gpu(device)[0]["row"].device.index == torch.cuda.current_device()


def test_unavailable_device_error_lists_available_devices(frame):
    with pytest.raises(InputError, match=r"those present \(cpu.*not 'cuda:99'"):
        frame.batch(2).copy_to_gpu("cuda:99")


def test_listed_but_unusable_gpu_is_rejected(frame, monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nAdvice on debugging")

    monkeypatch.setattr(gpu, "is_gpu", lambda device: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(InputError, match=r"no kernel image is available\); pass another device"):
        frame.batch(2).copy_to_gpu("meta")


def test_user_function_runs_with_the_current_gpu_of_the_consumer(monkeypatch):
    class CurrentGpu(threading.local):
        index = 0

    @contextmanager
    def select_gpu(index):
        previous_index, current_gpu.index = current_gpu.index, index
        yield
        current_gpu.index = previous_index

    current_gpu = CurrentGpu()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current_gpu.index)
    monkeypatch.setattr(torch.cuda, "device", select_gpu)
    frame = DataFrame({"gpu": np.zeros(8, int)}).batch(1).map(lambda _: torch.cuda.current_device(), "gpu")
    with select_gpu(3):
        assert [batch["gpu"] for batch in frame.options(workers=2)] == [3] * 8
