import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Detections, Detector
from feedframe.ops.errors import InputError
from tests.support.darknet_files import write_small_model
from tests.support.shape_datasets import write_shape_dataset

IMAGE_NAMES = ["dog.jpg", "horses.jpg", "person.jpg"]
RANDOM_IMAGES = np.random.default_rng(0).integers(0, 256, (2, 32, 64, 3), np.uint8)


@pytest.fixture(scope="module", params=["cpu", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def detector(data, backend):
    return Detector.load(data / "models/yolov3-tiny.weights", backend=backend)


@pytest.fixture(scope="module")
def expected(data):
    return json.loads((data / "models/expected.json").read_text())


@pytest.fixture
def small_detector(tmp_path):
    return Detector.load(write_small_model(tmp_path))


def assert_detections_equal(actual, expected):
    assert actual.names == expected.names
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-2)


@pytest.mark.parametrize("image_name", IMAGE_NAMES)
def test_detect_matches_reference_detections(detector, data, expected, image_name):
    detections = detector.detect(data / "darknet-photos" / image_name)
    # The reference letterboxes in floats and Feedframe rounds to uint8, which may swap two close scores.
    actual, reference = (
        sorted(items, key=lambda item: item["name"]) for items in (detections.to_list(), expected["photos"][image_name])
    )
    assert actual == [
        {
            "name": item["name"],
            "score": pytest.approx(item["score"], abs=0.02),
            "box": pytest.approx(item["box"], abs=2),
        }
        for item in reference
    ]
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    assert detections.names == [detector.names[label] for label in detections.labels]


def test_all_image_input_types_give_equal_detections(detector, data):
    path = data / "darknet-photos/dog.jpg"
    pixels = np.array(Image.open(path))
    bgr = np.ascontiguousarray(pixels[..., ::-1])
    inputs = [str(path), path.read_bytes(), Image.open(path), bgr[..., ::-1], torch.tensor(pixels).permute(2, 0, 1)]
    expected = detector.detect(pixels)
    for _, detections in zip(inputs, detector.stream(iter(inputs)), strict=True):
        assert_detections_equal(detections, expected)


def test_predict_matches_detect_and_prepare_heads_postprocess(detector, data):
    paths = [str(data / "darknet-photos" / image_name) for image_name in IMAGE_NAMES]
    frame = DataFrame({"path": paths})
    rows = list(detector.predict(frame, 0.3, batch_size=2))
    assert [set(row) for row in rows] == [{"path", "detections"}] * 3
    for layout in ("NCHW", "NHWC"):
        (batch,) = detector.prepare(frame).batch(3, layout=layout)
        stepwise = detector.postprocess(detector.heads(batch["image"]), batch, 0.3)
        for row, detections in zip(rows, stepwise, strict=True):
            assert_detections_equal(row["detections"], detections)
    for row, path in zip(rows, paths, strict=True):
        assert_detections_equal(row["detections"], detector.detect(path, 0.3))


def test_annotations_remain_bound_to_the_paths_after_predict(small_detector, tmp_path):
    write_shape_dataset(tmp_path)
    dataset = DataFrame.from_annotations(tmp_path)
    frames = dataset, small_detector.predict(dataset)
    expected, actual = (frame.read_image("path").resize("image", 8)[0]["boxes"] for frame in frames)
    np.testing.assert_array_equal(actual, expected)


def test_predict_runs_the_network_in_the_main_process(small_detector, data):
    frame = DataFrame({"path": [str(data / "darknet-photos" / image_name) for image_name in IMAGE_NAMES]})
    predictions = small_detector.predict(frame.options(processes=2), 0.01)
    assert "processes=2" in predictions.explain()
    for row, expected in zip(predictions, small_detector.predict(frame, 0.01), strict=True):
        assert_detections_equal(row["detections"], expected["detections"])


def test_predict_preserves_input_columns(small_detector, data):
    annotated = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017")
    for frame in (annotated, annotated.read_image("path")):
        input_row, output_row = frame[1], small_detector.predict(frame)[1]
        assert set(output_row) == {*input_row, "detections"}
        for column, value in input_row.items():
            np.testing.assert_array_equal(output_row[column], value)


def test_ap_is_independent_of_batch_size(detector, data):
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017").take(7)
    unbatched_ap, batched_ap = (detector.evaluate(frame, batch_size=size).ap for size in (1, 5))
    assert 0 < unbatched_ap == pytest.approx(batched_ap, abs=1e-6)


def test_classes_are_filtered_before_the_limit(detector, data):
    detections = detector.detect(data / "darknet-photos/dog.jpg", max_detections=1, classes=[16, "cat"])
    assert (detections.names, detections.image_size) == (["dog"], (576, 768))


def test_predict_is_lazy_and_never_skips_a_file(small_detector, tmp_path):
    Image.fromarray(RANDOM_IMAGES[0]).save(tmp_path / "valid.png")
    frame = DataFrame({"path": [str(tmp_path / "valid.png"), str(tmp_path / "missing.png")]})
    predictions = small_detector.predict(frame)
    with pytest.raises(InputError, match=r"missing\.png"):
        list(predictions)
    with pytest.raises(InputError, match=r"missing\.png"):
        list(small_detector.predict(frame.options(on_error="skip")))


def test_detect_is_thread_safe(detector, data):
    paths = [data / "darknet-photos" / image_name for image_name in IMAGE_NAMES]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(detector.detect, paths))
    for detections, path in zip(results, paths, strict=True):
        assert_detections_equal(detections, detector.detect(path))


def test_non_square_input_size_matches_reference_boxes(data, expected, backend):
    detector = Detector.load(data / "models/yolov3-tiny.weights", size=(288, 416), backend=backend)
    detections, reference = detector.detect(data / "darknet-photos/person.jpg"), expected["photos"]["person.jpg"]
    boxes = dict(zip(detections.names, detections.boxes.tolist(), strict=True))
    assert boxes == {item["name"]: pytest.approx(item["box"], abs=10) for item in reference}


def test_heads_use_updated_module_weights(data, backend):
    detector = Detector.load(data / "models/yolov3-tiny.weights", size=64, backend=backend, precision="fp32")
    images = torch.tensor(RANDOM_IMAGES).reshape(1, 64, 64, 3).permute(0, 3, 1, 2)
    with torch.inference_mode():
        module = detector.module

    def run_optimizer_step():
        sum(head.mean() for head in module(images / 255)).backward()
        torch.optim.SGD(module.parameters(), lr=1e-3).step()

    def update_batch_norm_statistics():
        module.train()(images / 255)
        module.eval()

    for update_module in (run_optimizer_step, update_batch_norm_statistics):
        before = detector.heads(images)
        update_module()
        assert not torch.allclose(detector.heads(images)[0], before[0], atol=1e-2)
        torch.testing.assert_close(detector.heads(images), module(images / 255), atol=1e-3, rtol=1e-4)


def test_half_precision_heads_are_decoded_in_float32(small_detector):
    (batch,) = small_detector.prepare(DataFrame({"image": list(RANDOM_IMAGES)})).batch(2)
    bfloat16_heads = [head.bfloat16() for head in small_detector.heads(batch["image"])]
    expected = small_detector.postprocess([head.float() for head in bfloat16_heads], batch, 0.1)[1]
    assert len(expected) > 0
    assert_detections_equal(small_detector.postprocess(bfloat16_heads, batch, 0.1)[1], expected)


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 4000, 3), (4000, 3, 3)])
def test_boxes_are_clipped_for_extreme_aspect_ratios(small_detector, shape):
    detections = small_detector.detect(np.zeros(shape, np.uint8), 0.01)
    assert len(detections) > 0
    assert ((detections.boxes >= 0) & (detections.boxes <= [shape[1], shape[0]] * 2)).all()


def test_empty_detections_have_typed_empty_arrays(small_detector):
    detections = small_detector.detect(RANDOM_IMAGES[0], threshold=1)
    assert (detections.boxes.shape, detections.boxes.dtype, detections.labels.dtype) == ((0, 4), np.float32, np.int64)
    assert (detections.names, detections.to_list(), repr(detections)) == ([], [], "Detections(0)")
    np.testing.assert_array_equal(detections.draw(RANDOM_IMAGES[0]), RANDOM_IMAGES[0])


def test_detections_repr_to_torchmetrics_and_draw():
    detections = Detections(np.float32([[20, 40, 80, 90]]), np.float32([0.876]), np.array([3]), ["cat"], (100, 120))
    assert repr(detections) == "Detections(1)\n  cat  88%  [20, 40, 80, 90]"
    tensors = detections.to_torchmetrics()
    assert (tensors["boxes"].tolist(), tensors["labels"].tolist()) == ([[20, 40, 80, 90]], [3])
    assert [tensor.dtype for tensor in tensors.values()] == [torch.float32, torch.float32, torch.int64]
    black = np.zeros((100, 120, 3), np.uint8)
    is_drawn = np.array(detections.draw(black)).any(axis=2)
    assert is_drawn[40:91, [20, 80]].all() and is_drawn[[40, 90], 20:81].all()
    assert is_drawn[28:39, 20:50].any(), "the caption is above the box"
    assert not is_drawn[42:89, 22:79].any() and not is_drawn[91:].any() and not black.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda detector: detector.detect(RANDOM_IMAGES[0] / 255), r"RGB uint8 of shape \(H, W, 3\) .* not float64"),
        (lambda detector: detector.detect(RANDOM_IMAGES), r"not uint8 \(2, 32, 64, 3\)"),
        (lambda detector: detector.heads(RANDOM_IMAGES[:, :16]), r"input size is \(32, 64\), not \(16, 64\)"),
        (
            lambda detector: detector.postprocess([], {"image": RANDOM_IMAGES}),
            r"expected heads of shapes \[\(2, 14, 4, 8\)\]",
        ),
        (lambda detector: detector.predict(DataFrame({"path": ["a.jpg"]}), 50), "threshold must be between"),
    ],
)
def test_invalid_arguments_are_rejected(small_detector, call, message):
    with pytest.raises(InputError, match=message):
        call(small_detector)


@pytest.mark.parametrize("option", [{"backend": "onnx"}, {"precision": "int4"}, {"device": "tpu"}, {"threads": 0}])
def test_invalid_load_options_are_rejected(tmp_path, option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} must be"):
        Detector.load(write_small_model(tmp_path), **option)
