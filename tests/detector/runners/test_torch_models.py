"""`Detector.from_torch` gives the predictions of torchvision and Transformers, for small seeded models."""

import copy

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.ops import InputError

IMAGES = [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in ((50, 70), (90, 60))]


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def create_torchvision_model(kind, label_count):
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.BatchNorm2d(32))
    backbone.out_channels = 32
    anchors, sizes = AnchorGenerator(((16, 32),), ((1,),)), {"min_size": 64, "max_size": 96}
    if kind == "faster-rcnn":
        options = {"rpn_anchor_generator": anchors, "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2)}
        return detection.FasterRCNN(backbone, label_count, box_score_thresh=0, **options, **sizes)
    return detection.RetinaNet(backbone, label_count, anchor_generator=anchors, score_thresh=0, **sizes)


def assert_detections_match(detections, result, names, image):
    """Compare with a library's result, whose labels index `names`. Ties may be ordered differently."""
    limits = np.tile(image.shape[1::-1], 2)
    rows = zip(
        result["labels"].tolist(), result["scores"].tolist(), result["boxes"].numpy().clip(0, limits), strict=True
    )
    expected = sorted((names[label], score, *box) for label, score, box in rows if names[label])
    actual = sorted(zip(detections.names, detections.scores.tolist(), *detections.boxes.T, strict=True))
    assert len(actual) > 3
    assert [row[0] for row in actual] == [row[0] for row in expected]
    np.testing.assert_allclose([row[1:] for row in actual], [row[1:] for row in expected], atol=1e-3)


@pytest.mark.parametrize("kind", ["faster-rcnn", "retinanet"])
def test_torchvision_predictions_and_module_state(kind):
    module = create_torchvision_model(kind, 3)
    module.backbone[0].eval()
    detector, state = Detector.from_torch(module, ["cat", "dog"]), copy.deepcopy(module.state_dict())
    rows = detector.predict(DataFrame({"image": IMAGES}), 0).column("detections")
    results = [*rows, copy.deepcopy(detector).detect(IMAGES[0], 0)]
    assert module.training and not module.backbone[0].training
    torch.testing.assert_close(module.state_dict(), state)
    for detections, image in zip(results, [*IMAGES, IMAGES[0]], strict=True):
        with torch.no_grad():
            (result,) = module.eval()([torch.from_numpy(image).permute(2, 0, 1) / 255])
        assert_detections_match(detections, result, [None, "cat", "dog"], image)
    assert (detector.names, detector.size, detector.name) == (("cat", "dog"), None, type(module).__name__)


def test_torchvision_labels_are_coco_category_ids(data):
    module = create_torchvision_model("faster-rcnn", 91)
    module.roi_heads.box_predictor.cls_score.bias.data[18] = 20
    detector = Detector.from_torch(module)
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017")
    assert list(detector.names) == frame.classes
    assert frame.classes[list(frame.category_ids).index(18)] == "dog"
    assert set(detector.detect(IMAGES[0], tile=40).names) == {"dog"}
    assert detector.evaluate(frame.take(2)).images == 2


def create_transformers_model(kind):
    import transformers

    names = {"id2label": {0: "N/A", 1: "cat", 2: "dog"}}
    backbone = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    sizes = {"d_model": 32, "decoder_layers": 2, "encoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    if kind == "detr":
        backbone_config = transformers.ResNetConfig(**backbone, out_features=["stage4"])
        module = transformers.DetrForObjectDetection(
            transformers.DetrConfig(backbone_config=backbone_config, num_queries=20, **sizes, **names)
        )
        module.class_labels_classifier.bias.data[1] = 1
        return module, transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 90})
    backbone_config = transformers.RTDetrResNetConfig(**backbone, out_indices=[2, 3, 4])
    channels = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = transformers.RTDetrConfig(backbone_config=backbone_config, num_queries=20, **channels, **sizes, **names)
    module = transformers.RTDetrForObjectDetection(config)
    module.model.decoder.class_embed[-1].bias.data[1] = 1
    return module, transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})


@pytest.mark.parametrize("kind", ["detr", "rt-detr"])
def test_transformers_predictions(kind, tmp_path):
    module, processor = create_transformers_model(kind)
    with pytest.raises(InputError, match="pass processor="):
        Detector.from_torch(module)
    module.save_pretrained(tmp_path)
    pretrained_module = type(module).from_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot load an image processor"):
        Detector.from_torch(pretrained_module)
    processor.save_pretrained(tmp_path)
    frame = Detector.from_torch(pretrained_module).predict(DataFrame({"image": IMAGES}), 0.1)
    results = [*frame.column("detections"), Detector.from_torch(module, processor=processor).detect(IMAGES[0], 0.1)]
    for detections, image in zip(results, [*IMAGES, IMAGES[0]], strict=True):
        with torch.no_grad():
            outputs = module.eval()(**processor(image, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0.1, [image.shape[:2]])
        assert_detections_match(detections, result, [None, "cat", "dog"], image)


def test_invalid_arguments():
    with pytest.raises(InputError, match="wrap it in a DetectionModel"):
        Detector.from_torch(torch.nn.Conv2d(3, 3, 1))
    with pytest.raises(InputError, match="has 2 classes, but there are 4 class names"):
        Detector.from_torch(create_torchvision_model("retinanet", 3), list("abcd"))
