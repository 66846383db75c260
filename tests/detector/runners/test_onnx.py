"""ONNX detectors: real models, the layout and preprocessing of each family, and invalid files."""

import json
import pickle
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.detector.runners import onnx_session
from feedframe.ops import InputError
from tests.release.pipelines import FIXTURES, STARTING_MODEL, create_image
from tests.support.onnx_files import create_rows, write_constant_model
from tests.support.yolox_reference import compute_reference_ap

IMAGE = np.random.default_rng(0).integers(0, 256, (101, 192, 3), np.uint8)
"""Letterboxed to 64 x 96, it is 50 rows high and starts at row 7."""
YOLOV5_METADATA = {"stride": 32, "names": {0: "cat", 1: "dog"}}
YOLOV5_ROWS = create_rows([48, 32, 20, 10, 0.9, 0.1, 1.0], [49, 32, 20, 10, 0.8, 0.0, 1.0])
RF_DETR_INPUTS = {"input": (1, 3, 64, 96)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def yolox(data):
    return Detector.load(data / "onnx/yolox_nano.onnx", family="yolox")


@pytest.fixture
def session_inputs(monkeypatch):
    """Lists the inputs of every session call."""
    run, calls = onnxruntime.InferenceSession.run, []

    def record_inputs(session, names, inputs):
        calls.append({name: values.copy() for name, values in inputs.items()})
        return run(session, names, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", record_inputs)
    return calls


def write_yolov5(path, **options):
    return write_constant_model(path, {"output0": YOLOV5_ROWS}, **{"metadata": YOLOV5_METADATA, **options})


def write_yolox(path):
    return write_constant_model(path, {"output": np.zeros((1, 126, 7), np.float32)})


def write_rf_detr(path, label_count=91, label=18, metadata=None):
    logits = np.full((1, 20, label_count), -9, np.float32)
    logits[0, :2, label] = 2, 1
    boxes = create_rows([0.5, 0.5, 0.25, 0.5], [0.5, 0.5, 0.25, 0.5])
    return write_constant_model(path, {"dets": boxes, "labels": logits}, inputs=RF_DETR_INPUTS, metadata=metadata)


def write_rt_detr(path, label_nodes=None, class_count=80):
    """The deployed postprocessor, with the flat indices 96 and 2 as its selection."""
    label_nodes = label_nodes or [
        helper.make_node("Div", ["index", "count"], ["query"]),
        helper.make_node("Mul", ["query", "count"], ["offset"]),
        helper.make_node("Sub", ["index", "offset"], ["labels"]),
    ]
    box_nodes = [
        helper.make_node("Concat", ["orig_target_sizes"] * 2, ["sizes"], axis=1),
        helper.make_node("Cast", ["sizes"], ["scales"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["fractions", "scales"], ["boxes"]),
    ]
    return write_constant_model(
        path,
        {"labels": (1, 2), "boxes": (1, 2, 4), "scores": np.array([[0.9, 0.2]], np.float32)},
        inputs={"images": ("N", 3, 64, 96), "orig_target_sizes": ("N", 2)},
        nodes=[*label_nodes, *box_nodes],
        constants={"index": [[96, 2]], "count": class_count, "fractions": create_rows([0.25, 0, 0.5, 1], row_count=2)},
    )


def test_yolox_ap_matches_an_independent_implementation(yolox, data):
    annotations, images = data / "coco/instances_val2017.json", data / "coco/val2017"
    frame = DataFrame.from_coco(annotations, images=images).take(24)
    expected = compute_reference_ap(yolox.files[0], annotations, images, list(map(int, frame.column("image_id"))))
    assert expected > 0.3
    assert yolox.evaluate(frame).ap == pytest.approx(expected, abs=0.005)  # Few images amplify rounding differences.


def test_methods_and_copies_agree(yolox, data):
    paths = [str(data / "darknet-photos" / name) for name in ("dog.jpg", "horses.jpg")]
    expected = [yolox.detect(path) for path in paths]
    assert sorted(expected[0].names) == ["bicycle", "car", "dog"]
    np.testing.assert_allclose(expected[0].boxes[0], [133, 207, 325, 542], atol=2)
    frame = pickle.loads(pickle.dumps(yolox.predict(DataFrame({"path": paths}))))
    for results in (frame.column("detections"), yolox.stream(paths)):
        for actual, detections in zip(results, expected, strict=True):
            assert (actual.names, actual.image_size) == (detections.names, detections.image_size)
            np.testing.assert_allclose(actual.boxes, detections.boxes, atol=0.01)
    assert (yolox.name, yolox.backend, yolox.size, yolox.fit) == (
        "yolox_nano.onnx",
        "onnxruntime",
        (416, 416),
        "top-left",
    )


def test_commands_do_not_import_torch(data, tmp_path):
    model = ["-m", str(data / "onnx/yolox_nano.onnx"), "--family", "yolox", "--tile", "600", "--json"]
    dataset = json.loads((data / "coco/instances_val2017.json").read_text())
    image = dataset["images"][0]
    annotations = [record for record in dataset["annotations"] if record["image_id"] == image["id"]]
    (tmp_path / "set.json").write_text(json.dumps(dataset | {"images": [image], "annotations": annotations}))
    commands = [
        ["detect", str(data / "darknet-photos/dog.jpg"), "--no-draw", *model],
        ["eval", str(tmp_path / "set.json"), "--images", str(data / "coco/val2017"), *model],
    ]
    script = (
        f"import sys; from feedframe.cli import main; sys.exit(any(map(main, {commands})) or 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    detections, metrics = map(json.loads, output.splitlines())
    assert detections["detections"][0]["name"] == "dog"
    assert metrics["ap50"] > 0.5


def test_released_export_detects_like_its_darknet_model():
    exported, original = Detector.load(FIXTURES / "model.onnx"), Detector.load(STARTING_MODEL, precision="fp32")
    assert (exported.names, exported.size, exported.fit) == (original.names, original.size, original.fit)
    image = create_image(0, 50, 70)
    actual, expected = (detector.detect(image, 0.01, iou=1) for detector in (exported, original))
    # The export has only the best class of each box, and none if that class's probability is below 0.5.
    distances = np.abs(actual.boxes[:, None] - expected.boxes).sum(axis=2)
    matches = (distances + np.abs(actual.scores[:, None] - expected.scores)).argmin(axis=1)
    assert len(actual) > 10
    np.testing.assert_array_equal(actual.labels, expected.labels[matches])
    np.testing.assert_allclose(actual.boxes, expected.boxes[matches], atol=0.01)
    np.testing.assert_allclose(actual.scores, expected.scores[matches], atol=1e-4)
    assert len(exported.detect(image, 0.01, iou=0.1)) < len(actual)


def test_export_is_preprocessed_as_documented(session_inputs):
    Detector.load(FIXTURES / "model.onnx").detect(IMAGE)
    pixels, expected = torch.from_numpy(IMAGE).permute(2, 0, 1)[None].float(), np.full((1, 3, 32, 64), 128.0)
    expected[..., 2:62] = torch.nn.functional.interpolate(pixels, (32, 60), mode="bilinear", align_corners=True)
    np.testing.assert_allclose(session_inputs[-1]["input"] * 255, expected, atol=0.501)


def pad_image(size, top):
    canvas = np.full((64, 96, 3), 114.0)
    canvas[top : top + size[1], : size[0]] = cv2.resize(IMAGE, size)
    return canvas


@pytest.mark.parametrize(
    ("write_model", "family", "expected", "level"),
    [
        (write_yolov5, None, pad_image((96, 50), 7) / 255, 1 / 255),
        (write_yolox, "yolox", pad_image((96, 50), 0)[..., ::-1], 1),
        (
            write_rf_detr,
            None,
            (cv2.resize(IMAGE, (96, 64)) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
            0.018,
        ),
        (write_rt_detr, None, np.array(Image.fromarray(IMAGE).resize((96, 64), Image.BILINEAR)) / 255, 1 / 255),
    ],
)
def test_preprocessing_is_within_one_level_of_the_original(path, session_inputs, write_model, family, expected, level):
    detector = Detector.load(write_model(path), family=family)
    detector.detect(IMAGE)
    detector.predict(DataFrame({"image": [IMAGE]})).column("detections")
    for inputs in session_inputs[-2:]:
        np.testing.assert_allclose(next(iter(inputs.values()))[0].transpose(1, 2, 0), expected, atol=level)


@pytest.mark.parametrize("family", [None, "yolov5"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_yolov5_layout(path, family, dtype):
    write_yolov5(path, metadata=None if family else YOLOV5_METADATA, dtype=dtype)
    detections = Detector.load(path, names=["cat", "dog"] if family else None, family=family).detect(IMAGE)
    assert detections.names == ["dog"]
    np.testing.assert_allclose(detections.scores, [0.9])
    np.testing.assert_allclose(detections.boxes, [[76, 20 * 2.02, 116, 30 * 2.02]], rtol=1e-6)


def test_six_columns_are_not_identified_by_shape(path):
    write_constant_model(path, {"output0": create_rows([20, 20, 40, 40, 0.9, 1])})
    with pytest.raises(InputError, match=r"output0 \(1, 20, 6\).*family= \(--family\)"):
        Detector.load(path)
    assert Detector.load(path, family="yolov5").detect(IMAGE).boxes[0, 0] == 0
    assert Detector.load(path, names=["a", "b"], family="yolo26").detect(IMAGE).boxes[0, 0] == 40


def test_yolov5_metadata_with_yolov8_layout(path):
    output = create_rows([48, 32, 20, 10, 0.1, 0.7]).transpose(0, 2, 1).copy()
    detector = Detector.load(write_constant_model(path, {"output0": output}, metadata=YOLOV5_METADATA))
    assert detector.detect(IMAGE).to_list() == [{"name": "dog", "score": 0.7, "box": [76, 40.4, 116, 60.6]}]


def test_yolov5_family_rejects_a_yolox_model(data):
    with pytest.raises(InputError, match=r"boxes in pixels.*pass family='yolox' \(--family\)"):
        Detector.load(data / "onnx/yolox_nano.onnx", family="yolov5")


@pytest.mark.parametrize(("objectness", "is_ambiguous"), [(0.001, True), (1, False)], ids=["YOLOX", "YOLOv6"])
def test_yolov5_family_warns_about_a_decoded_yolox_grid(path, objectness, is_ambiguous, caplog):
    output = np.full((1, 126, 7), objectness, np.float32)
    output[0, :, :2] = np.linspace(0, 64, 126)[:, None]
    Detector.load(write_constant_model(path, {"output": output}), family="yolov5")
    assert ("pass family='yolox'" in caplog.text) == is_ambiguous


def test_yolox_export_that_decodes_its_boxes(path):
    output = np.zeros((1, 126, 7), np.float32)
    output[0, :, :2] = np.linspace(0, 64, 126)[:, None]
    output[0, 100] = 48, 25, 20, 10, 0.9, 1, 0
    detector = Detector.load(write_constant_model(path, {"output": output}), family="yolox")
    assert detector.detect(IMAGE).to_list() == [{"name": "0", "score": 0.9, "box": [76, 40.4, 116, 60.6]}]


def test_rf_detr_labels_are_coco_category_ids(path):
    detector = Detector.load(write_rf_detr(path))
    detections = detector.detect(IMAGE)
    assert (len(detector.names), detections.names, detections.labels.tolist()) == (80, ["dog", "dog"], [16, 16])
    np.testing.assert_allclose(detections.scores, [0.8808, 0.7311], atol=1e-4)
    np.testing.assert_allclose(detections.boxes[0], [72, 25.25, 120, 75.75])


def test_rf_detr_with_three_classes(path):
    values = {"means": [0, 0, 0], "stds": [1, 1, 1], "class_id_to_name": {0: "a", 1: "b", 2: "c"}}
    detector = Detector.load(write_rf_detr(path, 4, 2, {"rfdetr_inference": json.dumps(values)}))
    assert (detector.names, detector.detect(IMAGE, max_detections=1).names) == (("a", "b", "c"), ["c"])
    with pytest.raises(InputError, match="name each unused label 'N/A'"):
        Detector.load(write_rf_detr(path, 4, 2), names=["a", "b", "c"])
    assert Detector.load(path, names=["N/A", "a", "b", "c"]).detect(IMAGE).names == ["b", "b"]


def test_rt_detr_class_count_comes_from_the_graph(path):
    detections = Detector.load(write_rt_detr(path), family="d-fine").detect(IMAGE)
    assert detections.to_list() == [{"name": "dog", "score": 0.9, "box": [48, 0, 96, 101]}]
    write_rt_detr(path, [helper.make_node("Mod", ["index", "count"], ["labels"])], class_count=5)
    assert Detector.load(path).detect(IMAGE, 0.1).names == ["1", "2"]
    write_rt_detr(path, [helper.make_node("Identity", ["index"], ["labels"])])
    with pytest.raises(InputError, match=r"does not record its classes; pass names="):
        Detector.load(path)
    with pytest.raises(InputError, match="predicted the label 96, but has 2 class names"):
        Detector.load(path, names=["a", "b"]).detect(IMAGE)


def test_dynamic_size_must_be_provided(path, session_inputs):
    write_yolov5(path, inputs={"images": ("batch", 3, "height", "width")})
    with pytest.raises(InputError, match=r"pass size= \(--size\)"):
        Detector.load(path)
    Detector.load(path, size=(32, 64)).detect(IMAGE)
    assert session_inputs[-1]["images"].shape == (1, 3, 32, 64)


def test_external_weights_and_a_deleted_file(path, monkeypatch, tmp_path_factory):
    onnx.save(onnx.load(write_yolov5(path)), path, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.chdir(path.parent)
    detector = Detector.load(path.name, threads=2)
    path.unlink()
    monkeypatch.chdir(tmp_path_factory.mktemp("other"))
    assert detector.detect(IMAGE).names == ["dog"]


@pytest.mark.parametrize(
    ("model_options", "arguments", "message"),
    [
        ({}, {"family": "yolov4"}, "family must be one of"),
        ({}, {"family": "yolox"}, "is a yolov5 model, not yolox"),
        ({}, {"size": 32}, r"has the fixed input images \(1, 3, 64, 96\)"),
        ({}, {"names": ["a"]}, "has 2 classes, but there are 1 class names"),
        ({}, {"cfg": "a.cfg", "precision": "fp32"}, "cfg and precision cannot apply"),
        ({"metadata": None}, {"family": "yolox"}, "one row per cell"),
        ({"metadata": None}, {"family": "yolov8"}, r"has the output \(batch, 4 \+ classes, rows\)"),
        ({"metadata": None}, {"family": "rf-detr"}, "dets, labels"),
        ({"metadata": {"stride": 32, "names": "{0: open()}"}}, {}, "invalid metadata"),
        ({"metadata": {"stride": 32, "names": {10**9: "a"}}}, {}, "invalid metadata"),
        ({"metadata": {"task": "obb", "names": ["a"]}}, {}, "task is 'obb'"),
        ({"metadata": {"feedframe.format_version": 2}}, {}, "format version is '2'"),
        ({"inputs": {"images": (1, 64, 96, 3)}}, {}, "expected one input"),
        ({"inputs": {"images": (1, 3, 10**5, 10**5)}}, {}, "exceeds 67,108,864 pixels"),
        ({"dtype": np.uint8}, {}, "must be float32 or float16"),
    ],
)
def test_invalid_models_and_arguments(path, model_options, arguments, message):
    with pytest.raises(InputError, match=message):
        Detector.load(write_yolov5(path, **model_options), **arguments)


def test_nan_weights_are_rejected(path):
    with pytest.raises(InputError, match="contains NaN"):
        Detector.load(write_constant_model(path, {"output0": YOLOV5_ROWS * np.nan}), family="yolov5")


@pytest.mark.parametrize("length", [0, 1, 100, -30])
def test_truncated_file_gives_one_line(path, capfd, length):
    path.write_bytes(write_yolox(path).read_bytes()[:length])
    with pytest.raises(InputError, match=r"^[^\n]*model\.onnx: not a valid ONNX model[^\n]*$"):
        Detector.load(path, family="yolox")
    assert capfd.readouterr() == ("", "")


def test_invalid_tensor_name(path):
    path.write_bytes(write_yolov5(path).read_bytes().replace(b"images", b"imag\xd1s"))
    with pytest.raises(InputError, match="not a valid ONNX model"):
        Detector.load(path)


def test_missing_extra_names_the_install_command(path, monkeypatch):
    monkeypatch.setattr(onnx_session, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'pip install "\.\[onnx\]"'):
        Detector.load(write_yolov5(path))


def test_darknet_members_are_rejected(path, tmp_path):
    detector = Detector.load(write_yolov5(path))
    assert not hasattr(detector, "module")
    with pytest.raises(InputError, match=r"save needs a darknet or GGUF model, and model\.onnx is not one"):
        detector.save(tmp_path / "model.gguf")
    with pytest.raises(InputError, match="Export the model to ONNX"):
        Detector.load(path.rename(tmp_path / "best.pt"))


def test_family_is_rejected_for_a_darknet_model():
    with pytest.raises(InputError, match=r"omit it for model\.gguf"):
        Detector.load("model.gguf", family="yolox")


@pytest.mark.parametrize("tile", [None, 64])
def test_predict_rejects_normalized_images(yolox, tile):
    with pytest.raises(InputError, match="'image' is normalized"):
        yolox.predict(DataFrame({"image": [IMAGE]}).normalize("image"), tile=tile)
