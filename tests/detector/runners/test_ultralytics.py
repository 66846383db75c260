"""Real exports of seeded Ultralytics models give the predictions of that package."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from tests.support.ultralytics_import import import_ultralytics

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 96
# Sizes that need only padding, because a random network amplifies the rounding of OpenCV's uint8 resize.
IMAGES = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in ((96, 70), (61, 96))]


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with import_ultralytics(tmp_path_factory.mktemp("ultralytics")) as package, pytest.MonkeyPatch.context() as patch:
        # `val` reports every class of a box, as Feedframe does, whereas `predict` reports only the best.
        nms = package.utils.nms
        patch.setattr(nms, "non_max_suppression", partial(nms.non_max_suppression, multi_label=True))
        yield package


def export_seeded_model(ultralytics, config, **options):
    """Calibrate batch norm and randomize the biases, so that the predictions depend on the image and the class."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = ultralytics.YOLO(config)
        for module in model.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.bias.fill_(1)
            elif isinstance(module, torch.nn.Conv2d) and module.out_channels == 80 and module.bias is not None:
                module.bias.normal_(-2, 0.2)
        model.model.train()(torch.rand(4, 3, SIZE, SIZE))
    model.model.names = {label: f"class {label}" for label in model.model.names}
    return model.export(format="onnx", imgsz=SIZE, simplify=False, verbose=False, **options)


def assert_predictions_match(ultralytics, path, images):
    detector, reference = Detector.load(path), ultralytics.YOLO(path)
    options = {"conf": 0.05, "iou": 0.45, "max_det": 30, "imgsz": SIZE, "rect": False, "verbose": False}
    results = reference.predict([image[..., ::-1] for image in images], batch=len(images), **options)
    frame = detector.predict(DataFrame({"image": images}), 0.05, max_detections=30)
    single = detector.detect(images[0], 0.05, max_detections=30)
    for actual, result in zip([*frame.column("detections"), single], [*results, results[0]], strict=True):
        assert len(actual) > 10
        assert actual.names == [result.names[label] for label in result.boxes.cls.tolist()]
        np.testing.assert_allclose(actual.scores, result.boxes.conf, atol=1e-4)
        np.testing.assert_allclose(actual.boxes, result.boxes.xyxy, atol=0.02)


@pytest.mark.parametrize(
    ("config", "options", "output_shape"),
    [
        ("yolov8n.yaml", {"dynamic": True}, None),
        ("yolo11n.yaml", {"batch": 2}, [2, 84, 189]),
        ("yolo26n.yaml", {"nms": False, "max_det": 100}, [1, 100, 6]),
    ],
)
def test_export_matches_ultralytics(ultralytics, tmp_path, monkeypatch, config, options, output_shape):
    monkeypatch.chdir(tmp_path)
    path = export_seeded_model(ultralytics, config, **options)
    assert output_shape in (None, onnxruntime.InferenceSession(path).get_outputs()[0].shape)
    assert_predictions_match(ultralytics, path, IMAGES)
