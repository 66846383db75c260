"""`batch(device=)` and `cache(device=)`, in Triton's interpreter and with `-m cuda` on a GPU."""

import gc
import importlib.util
import os
import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from feedframe.ops.gpu_rendering import mirror
from feedframe.ops.image.recipe import Recipe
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
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 40, 48, 3), np.uint8)
IMAGE_BYTES = PIXELS[0].nbytes
ONE_LEVEL = 1 / 255 + 1e-6
"""The renderers can round a value that is halfway between two uint8 levels differently."""
only_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_CUDA)])


def write_images(directory, suffix, images):
    paths = [str(directory / f"{row}.{suffix}") for row in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        Image.fromarray(pixels).save(path)
    return DataFrame({"path": paths, "label": np.arange(len(paths))}).options(workers=2).read_image("path")


@pytest.fixture
def jpegs(tmp_path):
    """The images are small, because the interpreter's time grows with the square of the downscaling factor."""
    return write_images(tmp_path, "jpg", PIXELS[:4, :12, :14])


@pytest.fixture
def pngs(tmp_path):
    return write_images(tmp_path, "png", PIXELS)


def assert_batches_close(actual, expected, device, tolerance):
    for actual_batch, expected_batch in zip(actual, expected, strict=True):
        assert actual_batch.pop("path", None) == expected_batch.pop("path", None)
        assert {tensor.device.type for tensor in actual_batch.values()} == {device}
        torch.testing.assert_close(actual_batch, expected_batch, rtol=0, atol=tolerance, check_device=False)
        np.testing.assert_equal(dict(actual_batch.source_transforms), dict(expected_batch.source_transforms))


def add_classification_steps(frame, size=12):
    frame = frame.random_resized_crop("image", size).random_flip("image")
    return frame.color_jitter("image", brightness=0.4, contrast=0.4, saturation=0.4).normalize("image", MEAN, STD)


def add_mosaic_steps(frame, size=12):
    frame = frame.mosaic("image", size).random_affine("image", degrees=10, scale=(0.5, 1.5), size=size)
    return frame.random_hsv("image").random_flip("image")


PIPELINES = {
    "classification": add_classification_steps,
    "mosaic": add_mosaic_steps,
    "letterbox and erase": lambda frame: frame.letterbox("image", 13).random_erase("image", p=1),
    "map": lambda frame: frame.map(lambda image: image[:9, ::-2], "image"),
    "mixup": lambda frame: frame.resize("image", 10).mixup("image", label="label", classes=5),
    "blur": lambda frame: frame.resize("image", 10).random_blur("image", sigma=0.3, p=1),
    "rand_augment": lambda frame: frame.center_crop("image", 10).rand_augment("image", num_ops=1),
    "fill color": lambda frame: frame.center_crop("image", 10).trivial_augment("image", fill=MEAN),
    "mixup_or_cutmix": lambda frame: frame.resize("image", 10).mixup_or_cutmix("image", classes=5),
}


@parametrize_gpu
@pytest.mark.parametrize("name", PIPELINES)
def test_retained_batches_match_the_cpu_renderer(jpegs, device, name):
    frame = PIPELINES[name](jpegs).epoch(0)
    with use_as_gpu(device):
        actual = list(frame.batch(3, dtype="float32", device=device))
    assert_batches_close(
        actual, frame.batch(3, dtype="float32"), device, 1e-4 if name == "classification" else ONE_LEVEL
    )


@only_cuda
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(("add_steps", "size"), [(add_classification_steps, 224), (add_mosaic_steps, 416)])
def test_full_size_batches_match_the_cpu_renderer(data, device, add_steps, size, is_cached):
    frame = DataFrame.from_folder(data / "coco/val2017").take(80).read_image("path").select("image")
    frame = add_steps((frame.cache("image", device=device) if is_cached else frame).repeat(3), size).epoch(0)
    actual = list(frame.batch(70, dtype="float32", device=device))
    for actual_batch, expected_batch in zip(actual, frame.batch(70, dtype="float32"), strict=True):
        # Rounding decides the layer of a pixel whose center is on a rotated edge.
        assert ((actual_batch["image"].cpu() - expected_batch["image"]).abs() > ONE_LEVEL).float().mean() < 1e-5


@parametrize_gpu
@pytest.mark.parametrize(("layout", "dtype"), [("NHWC", None), ("NCHW", "float16"), ("NHWC", "bfloat16")])
def test_layout_dtype_and_wrapped_last_batch_match_the_cpu_renderer(pngs, device, layout, dtype):
    frame, options = pngs.take(2).center_crop("image", 6), {"dtype": dtype, "last": "wrap"}
    with use_as_gpu(device):
        actual = list(frame.batch(3, layout, device=device, **options))
    tolerance = 2**-8 if (device, dtype) == ("cpu", "bfloat16") else 0  # The interpreter truncates to bfloat16.
    assert_batches_close(actual, frame.batch(3, layout, **options), device, tolerance)


@parametrize_gpu
def test_ragged_and_int16_images_are_copied_unchanged(device):
    frame = DataFrame({"image": [PIXELS[0, :3], PIXELS[1, :4]], "signed": PIXELS[:2].astype(np.int16) - 99})
    with use_as_gpu(device):
        batch = frame.batch(2, "NHWC", ragged="image", device=device)[0]
    assert [image.tolist() for image in batch["image"]] == [PIXELS[0, :3].tolist(), PIXELS[1, :4].tolist()]
    np.testing.assert_array_equal(batch["signed"].cpu(), PIXELS[:2].astype(np.int16) - 99)
    assert batch["signed"].device.type == batch["image"][1].device.type == device


@parametrize_gpu
def test_slow_consumer_on_a_separate_stream_reads_correct_batches(pngs, device):
    with use_as_gpu(device):
        consumer_stream, images = gpu.cuda.Stream(torch.device(device)), []
        batches = pngs.center_crop("image", 4).options(prefetch=1).batch(1, "NHWC", device=device)
        with gpu.run_on_stream(consumer_stream):
            for batch in batches:
                queue_slow_work(device)
                images.append(batch["image"].clone())
    np.testing.assert_array_equal(torch.cat(images).cpu(), PIXELS[:, 18:22, 22:26])


@parametrize_gpu
def test_values_do_not_depend_on_the_batch_size(jpegs, device):
    frame = add_classification_steps(jpegs.take(2), 17).epoch(0)
    with use_as_gpu(device):
        assert torch.equal(frame.batch(2, device=device)[0]["image"][1:], frame.batch(1, device=device)[1]["image"])


def test_step_after_batch_is_fused_and_the_consumer_stream_is_recorded(pngs):
    with simulate_gpu() as cuda:
        batches = pngs.take(1).batch(1, device="cpu").center_crop("image", 4).normalize("image", 0.5)
        with cuda.stream(consumer_stream := cuda.Stream("cpu")):
            [batch] = batches
    assert "Column 'image' on cpu: center_crop + normalize + batch" in batches.explain()
    assert (get_storage_address(batch["image"]), consumer_stream) in cuda.claims
    np.testing.assert_allclose(batch["image"][0].permute(1, 2, 0), PIXELS[0, 18:22, 22:26] / 255 - 0.5, atol=1e-6)


def test_unreadable_row_is_skipped(pngs):
    frame = pngs.take(3).center_crop("image", 4).options(on_error="skip").epoch(0)
    os.truncate(frame.column("path")[1], 200)
    with simulate_gpu():
        actual = list(frame.batch(3, device="cpu"))
    assert_batches_close(actual, frame.batch(3), "cpu", 0)
    assert 1 not in actual[0]["label"]


def test_device_other_than_a_gpu_receives_a_copy(pngs):
    batch = pngs.cache("image", device="cpu").batch(2, device="meta")[0]
    assert (batch["image"].device.type, batch["image"].shape, batch["label"].is_meta) == ("meta", (2, 3, 40, 48), True)


def test_invalid_arguments_are_rejected_at_the_call(pngs, monkeypatch):
    with pytest.raises(InputError, match="not 'cuda:99'"):
        pngs.batch(2, device="cuda:99")
    with pytest.raises(InputError, match="not 'cuda:99'"):
        pngs.cache("image", device="cuda:99")
    with pytest.raises(InputError, match="also pass device="):
        pngs.cache("image", max_device_bytes=1)
    with simulate_gpu(), monkeypatch.context() as patch:
        patch.setattr(gpu, "is_gpu", lambda device: True)
        with pytest.raises(InputError, match="pass the same device to both"):
            pngs.cache("image", device="meta").batch(2, device="cpu")
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        with pytest.raises(InputError, match=r"requires Triton.*pip install"):
            pngs.batch(2, device="cpu")


def count_staged_images(cuda, batches):
    """Iterate one epoch. Return its images, and the size of its staging buffers as a number of source images."""
    cuda.copies.clear()
    images = torch.cat([batch["image"] for batch in batches])
    return images, sum(shape[0] for _, shape, *_ in cuda.copies if len(shape) == 1) // IMAGE_BYTES


def build_cached_batches(frame, device="cpu", **options):
    frame = frame.select("image").cache("image", device=device, **options)
    return frame.resize("image", 10, "nearest").batch(5, "NHWC", device=device)


@pytest.mark.parametrize(
    ("max_device_bytes", "uploaded_count"), [(None, 0), (0, 5), (int(3.5 * IMAGE_BYTES), 2)], ids=str
)
def test_later_epochs_upload_only_the_images_beyond_the_budget(pngs, max_device_bytes, uploaded_count):
    with simulate_gpu() as cuda:
        batches = build_cached_batches(pngs, max_device_bytes=max_device_bytes)
        epochs = [count_staged_images(cuda, batches) for _ in range(2)]
    assert [count for _, count in epochs] == [5, uploaded_count]
    for images, _ in epochs:
        np.testing.assert_array_equal(images, PIXELS[:, ::4, ::4])


@parametrize_gpu
def test_gpu_cache_serves_changed_files_and_survives_pickling(pngs, device, monkeypatch):
    monkeypatch.setattr(mirror, "_UPLOAD_BYTES", 4000)
    with use_as_gpu(device):
        batches = build_cached_batches(pngs, device)
        assert torch.equal(batches[0]["image"], batches[0]["image"])
        Image.fromarray(255 - PIXELS[2]).save(pngs.column("path")[2])
        results = [frame[0]["image"].cpu() for frame in (batches, batches, pickle.loads(pickle.dumps(batches)))]
    expected = PIXELS[:, ::4, ::4].copy()
    expected[2] = 255 - expected[2]
    np.testing.assert_array_equal(results, [expected] * 3)


def test_gpu_cache_follows_a_replaced_host_cache(pngs):
    class Inverter:
        """The cache computes its fingerprint before `mask` changes, so only verification detects the change."""

        mask = 0

    with simulate_gpu():
        batches = build_cached_batches(pngs.map(lambda image: image ^ np.uint8(Inverter.mask), "image"))
        for Inverter.mask in (0, 0, 255, 255):
            np.testing.assert_array_equal(batches[0]["image"], PIXELS[:, ::4, ::4] ^ Inverter.mask)


def test_gpu_cache_holds_the_reduced_scale_of_a_jpeg(tmp_path):
    frame = write_images(tmp_path, "jpg", [np.tile(PIXELS[0], (2, 2, 1))]).select("image")
    with simulate_gpu() as cuda:
        batches = frame.cache("image", device="cpu").resize("image", 10).batch(1, device="cpu")
        actual = [batches[0], batches[0]]
    assert_batches_close(actual, [frame.resize("image", 10).batch(1)[0]] * 2, "cpu", 1)
    first_bytes, second_bytes = (shape[0] for _, shape, *_ in cuda.copies if len(shape) == 1)
    assert first_bytes - second_bytes == 20 * 24 * 3


def test_gpu_cache_stops_growing_when_memory_is_exhausted(pngs, monkeypatch, caplog):
    def allocate_batches_only(shape, dtype, stream):
        if len(shape) == 1:
            raise torch.OutOfMemoryError
        return torch.empty(shape, dtype=dtype)

    monkeypatch.setattr(gpu, "allocate_on_stream", allocate_batches_only)
    with simulate_gpu() as cuda:
        batches = build_cached_batches(pngs)
        images, uploaded_count = [count_staged_images(cuda, batches) for _ in range(3)][-1]
    np.testing.assert_array_equal(images, PIXELS[:, ::4, ::4])
    assert (uploaded_count, caplog.text.count("out of memory")) == (5, 1)


def test_gpu_cache_is_allocated_once_and_freed_with_its_frames(pngs, monkeypatch):
    references, allocate_on_stream = [], gpu.allocate_on_stream

    def record_allocation(*arguments):
        references.append(weakref.ref(tensor := allocate_on_stream(*arguments)))
        return tensor

    monkeypatch.setattr(gpu, "allocate_on_stream", record_allocation)
    with simulate_gpu():
        batches = build_cached_batches(pngs.take(1))
        assert sum(len(batch["image"]) for _ in range(3) for batch in batches) == 3
    gc.collect()
    assert [reference().ndim for reference in references if reference() is not None] == [1]
    del batches
    gc.collect()
    assert all(reference() is None for reference in references)


@only_cuda
def test_gpu_memory_is_flat_over_200_epochs_and_released_with_the_frame(jpegs, device):
    def measure_allocated_bytes():
        gc.collect()
        torch.cuda.synchronize()
        torch.empty(1, device=device)  # An allocation processes the frees that `record_stream` deferred.
        return torch.cuda.memory_allocated()

    initial_bytes = measure_allocated_bytes()
    batches = add_classification_steps(jpegs.cache("image", device=device).repeat(8), 224).batch(16, device=device)
    measurements = []
    for epoch_count in (20, 180):
        for _ in range(epoch_count):
            assert sum(len(batch["image"]) for batch in batches) == 32
        measurements.append((measure_allocated_bytes(), torch.cuda.memory_reserved()))
    (early_allocated, early_reserved), (allocated, reserved) = measurements
    assert allocated == early_allocated > initial_bytes
    assert reserved <= early_reserved + 2**26  # One retained batch per epoch would add over 1 GiB.
    del batches
    assert measure_allocated_bytes() == initial_bytes


EXPLANATIONS = {
    "classification": [
        "the CPU: read_image",
        "cpu: random_resized_crop + random_flip + color_jitter + normalize + batch",
    ],
    "mosaic": ["the CPU: read_image", "cpu: mosaic + random_affine + random_hsv + random_flip + batch"],
    "map": ["the CPU: read_image + map(<lambda>)", "cpu: batch"],
    "mixup": ["the CPU: read_image + resize", "cpu: mixup + batch"],
    "blur": [
        "the CPU: read_image",
        "cpu: resize + random_blur + batch",
        "the CPU in rows for which random_blur needs pixels: resize",
    ],
}


@pytest.mark.parametrize("name", EXPLANATIONS)
def test_explain_reports_where_each_step_runs(jpegs, name, monkeypatch):
    cpu_calls, to_pixels = [], Recipe.to_pixels
    monkeypatch.setattr(Recipe, "to_pixels", lambda recipe: cpu_calls.append(recipe) or to_pixels(recipe))
    with simulate_gpu():
        batches = PIPELINES[name](jpegs).take(2).batch(2, device="cpu")
        assert len(batches[0]["image"]) == 2
    lines = [line.removeprefix("Column 'image' on ") for line in batches.explain().splitlines() if "Column" in line]
    assert lines == EXPLANATIONS[name]
    assert bool(cpu_calls) == (name not in ("classification", "mosaic"))


def test_explain_reports_the_gpu_cache_and_ragged_images(pngs):
    with simulate_gpu():
        cached = pngs.cache("image", device="cpu").resize("image", 8)
        explanation = cached.batch(2, ragged="image", device="cpu").explain()
    assert explanation.endswith("Column 'image' on the CPU: read_image + resize\nCache on cpu: up to 1,000 MB")
    assert cached.batch(2).explain().endswith("Cache on cpu: unused, because batch has no device=")
