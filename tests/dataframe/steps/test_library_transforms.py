"""torchvision v2 and Albumentations transforms in `map`."""

import random
import subprocess
import sys

import albumentations as alb
import cloudpickle
import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from feedframe.dataframe import DataFrame, to_source
from feedframe.ops import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 20, 30, 3), np.uint8)
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
RANDOM_TRANSFORMS = {
    "torchvision": v2.Compose(
        [
            v2.RandomResizedCrop(16),
            v2.RandomChoice([v2.ColorJitter(0.4, 0.4), v2.AugMix(), v2.ElasticTransform(sigma=1)]),
            v2.GaussianNoise(),
            v2.RandomErasing(value="random"),
        ]
    ),
    "albumentations": alb.Compose(
        [alb.RandomResizedCrop((16, 16)), alb.OneOf([alb.ColorJitter(), alb.Rotate()]), alb.GaussNoise(p=1)], seed=1
    ),
}
parametrize_library = pytest.mark.parametrize("transform", RANDOM_TRANSFORMS.values(), ids=RANDOM_TRANSFORMS)


def read_images(frame):
    return np.array([row["image"] for row in frame])


def create_annotated_frame(row_count=1):
    """The second box has no area. The last row has no objects."""
    masks, label_map = np.zeros((3, 20, 30), bool), np.arange(600).reshape(20, 30)
    masks[0, 2:6, 1:5] = masks[2, 8:18, 14:28] = True
    columns = {
        "image": [IMAGES[0]] * (row_count + 1),
        "boxes": [[[1, 2, 5, 6], [9, 9, 9, 9], [14, 8, 28, 18]]] * row_count + [[]],
        "labels": [[7, 8, 9]] * row_count + [[]],
        "masks": [masks] * row_count + [masks[:0]],
        "map": [label_map] * (row_count + 1),
        "depth": [label_map.astype(np.float32) / 7] * (row_count + 1),
    }
    frame = DataFrame(columns).with_boxes("image").with_masks("image")
    return frame.with_masks("image", "map", per_object=False).with_masks("image", "depth", per_object=False)


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomSolarize(128, p=1),
        torch.nn.Sequential(v2.RandomSolarize(128, p=1)),
        v2.Compose([v2.ToPILImage(), v2.RandomSolarize(128, p=1)]),
        alb.Solarize((0.5, 0.5), p=1),
    ],
)
@pytest.mark.parametrize("shape", [(20, 30, 3), (20, 30, 1), (20, 30)])
def test_solarize_inverts_an_image_and_keeps_its_shape(transform, shape):
    image = np.resize(IMAGES, shape)
    actual = DataFrame({"image": [image]}).map(transform, "image")[0]["image"]
    np.testing.assert_array_equal(actual, np.where(image >= 128, 255 - image, image), strict=True)


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize(
    "create_transform",
    [
        lambda: v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]),
        lambda: v2.Compose([v2.ToTensor(), v2.Normalize(MEAN, STD)]),
        lambda: alb.Compose([alb.Normalize(MEAN, STD), alb.ToTensorV2()]),
    ],
)
def test_tensor_output_is_batched_in_the_requested_layout(create_transform):
    batch = DataFrame({"image": IMAGES}).map(create_transform(), "image").batch(12, layout="NCHW")[0]
    np.testing.assert_allclose(batch["image"], ((IMAGES / 255 - MEAN) / STD).transpose(0, 3, 1, 2), atol=1e-5)


@parametrize_library
def test_values_depend_only_on_seed_epoch_and_row(transform):
    def create_frame(seed=0):
        return DataFrame({"image": IMAGES[:1].repeat(48, axis=0)}, seed=seed).map(transform, "image")

    expected = read_images(create_frame().epoch(0).options(workers=0))
    assert len(np.unique(expected, axis=0)) == 48
    batches = create_frame().epoch(0).batch(2, layout="NHWC").options(workers=4, prefetch=8)
    np.testing.assert_array_equal(np.concatenate([batch["image"] for batch in batches]), expected)
    np.testing.assert_array_equal(create_frame()[31]["image"], expected[31])
    for other in (create_frame().epoch(1), create_frame(seed=1)):
        assert (other[0]["image"] != expected[0]).any()


@parametrize_library
def test_frame_that_is_pickled_as_for_a_worker_process_gives_the_same_values(transform):
    frame = DataFrame({"image": IMAGES}).map(transform, "image").epoch(0)
    expected = read_images(frame)
    np.testing.assert_array_equal(read_images(cloudpickle.loads(cloudpickle.dumps(frame))), expected)


@parametrize_library
def test_global_generators_are_not_advanced(transform):
    def get_states():
        numpy_state = np.random.get_state()
        return torch.get_rng_state().tolist(), numpy_state[1].tolist(), numpy_state[2], random.getstate()

    expected = get_states()
    read_images(DataFrame({"image": IMAGES}).repeat(3).map(transform, "image"))
    assert get_states() == expected


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomHorizontalFlip(0.5), v2.RandomVerticalFlip(0.25)]),
        alb.Compose([alb.HorizontalFlip(0.5), alb.VerticalFlip(0.25)]),
    ],
)
def test_decisions_are_independent_and_have_their_probabilities(transform):
    frame = DataFrame({"image": [np.arange(4, dtype=np.uint8).reshape(2, 2, 1)] * 400}).map(transform, "image")
    counts = np.bincount(read_images(frame)[:, 0, 0, 0], minlength=4)
    assert stats.chisquare(counts, [150, 150, 50, 50]).pvalue > 0.01


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((20, 10))]),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((20, 10)), v2.SanitizeBoundingBoxes()]),
        alb.Sequential([alb.HorizontalFlip(1), alb.CenterCrop(20, 10)], p=1),
        alb.Compose(
            [alb.HorizontalFlip(1), alb.CenterCrop(20, 10), alb.ToTensorV2()], alb.BboxParams("yolo", ["classes"])
        ),
    ],
)
def test_geometric_transform_gives_the_annotations_of_the_built_in_steps(transform):
    frame = create_annotated_frame()
    expected_rows = frame.random_flip("image", 1).center_crop("image", (20, 10))
    for actual, expected in zip(frame.map(transform, "image"), expected_rows, strict=True):
        for name in ("image", "labels", "masks", "map", "depth"):
            np.testing.assert_array_equal(actual[name], expected[name], strict=name != "labels")
        np.testing.assert_allclose(actual["boxes"], expected["boxes"], atol=1e-4)
    assert frame.map(transform, "image")[0]["labels"].tolist() == [9]


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(), v2.Resize((90, 90))]),
        alb.Compose([alb.Resize(120, 120), alb.D4(), alb.RandomCrop(90, 90)]),
    ],
)
def test_random_transform_keeps_boxes_around_their_masks(transform):
    rows = list(create_annotated_frame(12).take(12).map(transform, "image"))
    objects = [pair for row in rows for pair in zip(row["boxes"], row["masks"], strict=True)]
    assert len(objects) >= 12
    for box, mask in objects:
        ys, xs = mask.nonzero()
        np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1)


@pytest.mark.parametrize(
    "transform", [v2.Pad(2), v2.Pad(2, fill=128), alb.Pad(2), alb.PadIfNeeded(24, 34, fill_mask=9)]
)
def test_masks_are_padded_with_the_fill_of_their_column(transform):
    frame = create_annotated_frame().with_masks("image", "depth", per_object=False, fill=-1)
    for actual, row in zip(frame.map(transform, "image"), frame.random_flip("image", 0), strict=True):
        np.testing.assert_array_equal(actual["map"], np.pad(row["map"], 2, constant_values=255), strict=True)
        np.testing.assert_array_equal(actual["depth"], np.pad(row["depth"], 2, constant_values=-1), strict=True)
        assert actual["masks"].sum() == row["masks"].sum()


def test_albumentations_filters_boxes_by_its_own_parameters():
    transform = alb.Compose([alb.HorizontalFlip(1)], alb.BboxParams("coco", min_area=20))
    assert create_annotated_frame().map(transform, "image")[0]["labels"].tolist() == [9]


def test_label_map_with_as_many_rows_as_boxes_is_not_filtered():
    frame = DataFrame({"image": IMAGES[:1, :2], "boxes": [[[0, 0, 9, 2], [0, 0, 1, 1]]], "map": IMAGES[:1, :2, :, 0]})
    frame = frame.with_boxes("image").with_masks("image", "map", per_object=False)
    row = frame.map(v2.SanitizeBoundingBoxes(min_size=2), "image")[0]
    assert (len(row["boxes"]), row["map"].shape) == (1, (2, 30))


@pytest.mark.parametrize("transform", [v2.ColorJitter(0.4), alb.CLAHE(p=1)])
def test_photometric_transform_keeps_keypoints_and_the_source_transform(transform):
    frame = DataFrame({"image": IMAGES[:1], "keypoints": [[[[4, 6]]]]}).with_keypoints("image")
    batch = frame.resize("image", (40, 60)).map(transform, "image").batch(1)[0]
    assert batch["keypoints"][0].tolist() == [[[8, 12]]]
    assert to_source(batch["keypoints"], batch)[0].tolist() == [[[4, 6]]]


def test_into_leaves_the_annotations_with_the_original():
    row = create_annotated_frame().map(v2.RandomHorizontalFlip(1), "image", into="view")[0]
    np.testing.assert_array_equal(row["view"], row["image"][:, ::-1])
    assert row["boxes"][0].tolist() == [1, 2, 5, 6]


@pytest.mark.parametrize(
    ("deterministic_transform", "random_transform"),
    [(v2.Compose([v2.Resize((8, 8))]), v2.RandomCrop(8)), (alb.Resize(8, 8), alb.Resize(8, 8, p=0.5))],
)
def test_only_a_deterministic_transform_can_be_cached(deterministic_transform, random_transform):
    frame = DataFrame({"image": IMAGES})
    resized = frame.map(deterministic_transform, "image")
    np.testing.assert_array_equal(read_images(resized.cache("image")), read_images(resized))
    with pytest.raises(InputError, match="is random"):
        frame.map(random_transform, "image").cache("image")


def test_batch_transform_is_seeded_and_independent_of_the_layout():
    frame = DataFrame({"image": IMAGES / np.float32(255), "label": range(12)})
    planar, interleaved = (
        frame.batch(6, layout=layout).map(v2.CutMix(num_classes=12), "image", "label", into=["image", "label"])[0]
        for layout in ("NCHW", "NHWC")
    )
    assert torch.equal(planar["image"], interleaved["image"].permute(0, 3, 1, 2))
    assert torch.equal(planar["label"], interleaved["label"]) and planar["label"].count_nonzero() == 12


def create_image_pair():
    return DataFrame({"image": IMAGES, "right": IMAGES}).with_images("image", "right")


FLIP = v2.RandomHorizontalFlip()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.map(FLIP, "image", keeps_geometry=True), "RandomHorizontalFlip changes annotations"),
        (lambda frame: frame.map(v2.Lambda(torch.fliplr), "image"), "cannot tell whether Lambda"),
        (lambda frame: frame.map(alb.Lambda(), "image"), "cannot tell whether Lambda"),
        (lambda frame: frame.with_masks("image", stride=2).map(FLIP, "image"), "would leave 'masks'"),
        (lambda frame: frame.with_keypoints("image", "labels").map(FLIP, "image"), "would leave 'labels'"),
        (lambda frame: frame.map(FLIP, "image", "boxes"), "one image column"),
        (lambda frame: frame.map(FLIP, "image", into="a").map(v2.RGB(), "a", into="image"), "untransformed"),
        (lambda frame: frame.map(FLIP, "map"), "holds label-map values"),
        (lambda frame: create_image_pair().map(FLIP, "image"), "would leave 'right'"),
        (lambda frame: create_image_pair().map(FLIP, "right"), "could misalign 'right' with 'image'"),
        (lambda frame: frame.map(FLIP, "image", batched=True), "remove batched=True"),
        (lambda frame: frame.map(v2.FiveCrop(4), "image", into="crops")[0], "one image, not tuple"),
        (lambda frame: frame.batch(2).map(FLIP, "image"), "untransformed"),
        (lambda frame: frame.batch(2).map(FLIP, "image", "map", into=["a", "b"])[0], "call map before batch"),
        (lambda frame: frame.batch(2).map(alb.CLAHE(), "image"), "call map before batch"),
        (lambda frame: DataFrame({"path": ["a.jpg"]}).map(FLIP, "path")[0], "call read_image first"),
    ],
)
def test_call_that_could_give_a_wrong_result_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call(create_annotated_frame())


def test_map_of_a_function_imports_no_library():
    program = """
import sys
from feedframe.dataframe import DataFrame
assert DataFrame({"x": [-1]}).map(abs, "x")[0]["x"] == 1
assert not {"albumentations", "torch", "torchvision"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
