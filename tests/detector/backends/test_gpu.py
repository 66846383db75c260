import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, ranks
from feedframe.detector.backends import cuda_backend
from feedframe.detector.backends.half_precision import build_float16_module
from feedframe.detector.inference import candidates
from feedframe.detector.models.loader import load_model
from feedframe.ops.errors import InputError
from tests.support.cuda_simulation import NEEDS_CUDA, parametrize_gpu, queue_slow_work, simulate_gpu, use_as_gpu
from tests.support.darknet_files import write_small_model

IMAGES = np.random.default_rng(0).integers(0, 256, (70, 32, 64, 3), np.uint8)


@pytest.fixture
def model(tmp_path):
    return load_model(write_small_model(tmp_path), None, None, None, None, None, False)


def compute_reference_heads(model, images):
    """Compute the heads in float64, without folding batch norm."""
    module = Detector(model, device="cpu").module.double()
    with torch.no_grad():
        return [head.float() for head in module(torch.from_numpy(images).permute(0, 3, 1, 2).double() / 255)]


def assert_close(heads, expected, tolerance):
    torch.testing.assert_close(heads, expected, rtol=0, atol=tolerance, check_device=False)


@parametrize_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.02)])
def test_returned_heads_are_correct_for_any_batch_size_and_thread(model, device, precision, tolerance):
    (expected,) = compute_reference_heads(model, IMAGES)
    row_slices = [slice(70 - count, 70) for count in (1, 3, 4, 3, 70, 17, 32, 5, 2, 9, 33)]
    with use_as_gpu(device) as cuda, ThreadPoolExecutor(3) as pool:
        detector = Detector(model, device=device, precision=precision)
        results = list(pool.map(lambda rows: detector.heads(IMAGES[rows]), row_slices))
    for rows, heads in zip(row_slices, results, strict=True):
        assert heads[0].device == detector.device
        assert_close(heads, [expected[rows]], tolerance)
    assert cuda is None or len(cuda.graphs) == 6
    assert gc.isenabled()


@parametrize_gpu
def test_heads_wait_for_pending_planar_gpu_input(model, device):
    expected = compute_reference_heads(model, 255 - IMAGES[:4])
    with use_as_gpu(device):
        detector = Detector(model, device=device, precision="fp32")
        images = torch.from_numpy(IMAGES[:4]).permute(0, 3, 1, 2).contiguous().to(device)
        with torch.inference_mode(), torch.autocast(device):  # The graph must not capture either mode.
            detector.heads(images)
        queue_slow_work(device)
        assert_close(detector.heads(255 - images), expected, 1e-4)


@parametrize_gpu
def test_tf32_is_disabled_during_capture_and_restored(model, device):
    before = torch.backends.cudnn.conv.fp32_precision
    with use_as_gpu(device) as cuda:
        Detector(model, device=device, precision="fp32").heads(IMAGES[:1])
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"
    assert torch.backends.cudnn.allow_tf32
    assert cuda is None or all(graph.tf32 == {"ieee"} for graph in cuda.graphs)


def scale_kernels(model, first_factor, last_factor):
    first, last = model.weights[0], model.weights[2]
    weights = {
        0: replace(first, kernels=first.kernels * first_factor),
        2: replace(last, kernels=last.kernels * last_factor),
    }
    return replace(model, weights=weights)


@parametrize_gpu
@pytest.mark.parametrize(("factors", "is_half"), [((1, 1), True), ((1, 300), False), ((1e6, 1e-6), False)])
def test_float16_is_used_unless_it_exceeds_tolerance_or_overflows(model, device, factors, is_half):
    model = scale_kernels(model, *factors)
    expected = compute_reference_heads(model, IMAGES[:2])
    with use_as_gpu(device):
        (head,) = Detector(model, device=device).heads(IMAGES[:2])
    assert_close([head], expected, 0.02)
    assert torch.equal(head, head.half().float()) == is_half


@parametrize_gpu
def test_overflow_after_probe_falls_back_to_float32(model, device, caplog, monkeypatch):
    monkeypatch.setattr(cuda_backend, "create_probe_images", lambda _: np.zeros((1, 32, 64, 3), np.uint8))
    model = scale_kernels(model, 3e4, 1 / 3e4)
    expected = compute_reference_heads(model, IMAGES[:2])
    with use_as_gpu(device), caplog.at_level(logging.INFO, "feedframe"):
        detector = Detector(model, device=device)
        for _ in range(2):
            assert_close(detector.heads(IMAGES[:2]), expected, 1e-3)
    assert caplog.text.count("overflows float16") == 1


def test_float16_rounding_preserves_window_sums(model):
    exact = torch.from_numpy(model.weights[0].fold_batch_norm()[0]).double()
    actual = build_float16_module(model.network, model.weights).layers[0].convolution.weight
    errors = [(kernels.double() - exact).sum((2, 3)).abs().mean() for kernels in (actual, exact.half())]
    assert errors[0] < errors[1] / 10


@parametrize_gpu
@pytest.mark.parametrize(("threshold", "wait_count"), [(1, 1), (0.5, 1), (0, 2)])
def test_gpu_postprocessing_matches_cpu_for_any_candidate_count(model, device, threshold, wait_count, monkeypatch):
    monkeypatch.setattr(candidates, "_CANDIDATES_PER_IMAGE", 40)  # Each image has 64 candidates.
    detector = Detector(model, device="cpu")
    batch = detector.prepare(DataFrame({"image": IMAGES[:5]})).batch(5)[0]
    head = torch.from_numpy(np.random.default_rng(0).normal(0, 2, (5, 14, 4, 8)).astype(np.float32))
    expected = detector.postprocess([head], batch, threshold)
    with use_as_gpu(device) as cuda:
        actual = detector.postprocess([head.to(device)], batch, threshold)
    assert all(map(len, expected)) == (threshold < 1)
    for detections, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(detections.to_torchmetrics(), reference.to_torchmetrics(), rtol=0, atol=0)
    assert cuda is None or len(cuda.waits) == wait_count


@parametrize_gpu
def test_predict_and_detect_match_cpu_and_reflect_weight_updates(model, device):
    frame, cpu_detector = DataFrame({"image": IMAGES}), Detector(model, device="cpu", precision="fp32")
    expected = cpu_detector.predict(frame, 0.05, max_detections=1).column("detections")
    with use_as_gpu(device) as cuda:
        detector = Detector(model, device=device, precision="fp32")
        actual = detector.predict(frame, 0.05, max_detections=1).column("detections")
        actual[0] = detector.detect(IMAGES[0], 0.05, max_detections=1)
        with torch.no_grad():
            detector.module.to(device).layers[2].convolution.bias -= 100
        assert not detector.detect(IMAGES[0], 0.05)
    scores = [np.concatenate([detections.scores for detections in results]) for results in (actual, expected)]
    assert len(scores[0]) == 70 and scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert cuda is None or all(pinned for _, shape, pinned, _ in cuda.copies if len(shape) == 4 and shape[0] > 1)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("cpu", "yolov3-tiny"),
        *(pytest.param("cuda", name, marks=NEEDS_CUDA) for name in ("yolov3-tiny", "yolo-fastest-1.1")),
    ],
)
def test_float16_preserves_heads_and_ap(data, device, name):
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017")
    # float16 is slow on a CPU, so the simulation uses one small image, whose AP has a coarser resolution.
    frame, size, tolerance = (frame, None, 0.001) if device == "cuda" else (frame.take(1), 64, 0.01)
    weights = data / f"models/{name}.weights"
    reference = Detector.load(weights, size=size, device="cpu", backend="torch", precision="fp32")
    images = reference.prepare(frame).batch(32)[0]["image"]
    heads, ap = reference.heads(images), reference.evaluate(frame).ap
    with use_as_gpu(device):
        detector = Detector.load(weights, size=size, device=device)
        assert_close(detector.heads(images), heads, 0.15)
        assert detector.evaluate(frame.options(workers=0) if size else frame).ap == pytest.approx(ap, abs=tolerance)


@parametrize_gpu
def test_heads_reflect_fused_optimizer_updates(model, device):
    with use_as_gpu(device):
        detector = Detector(model, device=device, precision="fp32")
        bias = detector.module.to(device).layers[2].convolution.bias
        (before,) = detector.heads(IMAGES[:1])
        bias.grad = torch.ones_like(bias)
        torch.optim.SGD([bias], lr=3, fused=True).step()
        assert_close(detector.heads(IMAGES[:1]), [before - 3], 1e-4)


def test_module_is_created_on_cpu_regardless_of_default_device(model):
    with torch.device("meta"):
        module = Detector(model, device="cpu", backend="torch").module
    assert all(tensor.is_cpu for tensor in module.state_dict().values())


def test_auto_device_selects_gpu_by_local_rank(monkeypatch):
    monkeypatch.setattr(ranks, "resolve_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "3")
    for is_available, expected in (False, "cpu"), (True, "cuda:1"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda is_available=is_available: is_available)
        assert str(ranks.choose_device("auto")) == expected
    assert str(ranks.choose_device("cuda:0")) == "cuda:0"


def test_cpu_backend_requires_cpu_device(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert Detector(model, backend="cpu").device.type == "cpu"
    with simulate_gpu(), pytest.raises(InputError, match="backend 'cpu' cannot run on"):
        Detector(model, backend="cpu", device="cpu")


@pytest.mark.parametrize(("device", "message"), [("cuda:99", r"present \(cpu"), ("meta", "CPU or a CUDA GPU")])
def test_unsupported_devices_are_rejected(model, device, message):
    with pytest.raises(InputError, match=message):
        Detector(model, device=device)
