"""Interactions between steps of different packages."""

import json
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame, to_source
from feedframe.detector import Evaluator
from feedframe.ops import InputError
from tests.support.frame_fixtures import build_detection_frame, build_range_frame, read_epoch
from tests.support.resume_assertions import assert_rows_equal

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def create_image_frame(row_count=6, dtype=np.uint8, **columns):
    images = np.random.default_rng(0).integers(0, 256, (row_count, 20, 30, 3)).astype(dtype)
    return DataFrame({"image": images} | {name: [value] * row_count for name, value in columns.items()})


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int64, np.float32])
def test_rotating_a_label_map_creates_no_new_labels(dtype):
    labels = np.random.default_rng(0).choice([7, 113, 1001, 26003], (20, 30)).astype(dtype)
    frame = create_image_frame(mask=labels).with_masks("image", "mask", per_object=False)
    actual = np.unique(frame.random_affine("image", degrees=40, scale=(0.7, 1.5)).column("mask"))
    assert set(actual.tolist()) == {7, 113, 1001, 26003, 0 if dtype == np.float32 else 255}


def test_mosaic_preserves_labels_beyond_float_precision():
    frame = create_image_frame(mask=np.full((20, 30), -(2**60) - 1)).with_masks("image", "mask", per_object=False)
    assert np.unique(frame.mosaic("image", 30)[0]["mask"]).tolist() == [-(2**60) - 1, 255]


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame.random_flip("image"),
        lambda frame: frame.random_flip("image").resize("image", 20).random_hsv("image"),
        lambda frame: frame.random_jitter("image", size=20),
        lambda frame: frame.mosaic("image", 10),
    ],
)
def test_binding_annotations_after_a_random_transform_is_rejected(transform):
    transformed = transform(create_image_frame(boxes=[[1, 2, 3, 4]], file="mask.png"))
    with pytest.raises(InputError, match=r"'boxes' would not fit 'image'.*before"):
        transformed.with_boxes("image")
    with pytest.raises(InputError, match="'mask' would not fit 'image'"):
        transformed.read_mask("file")
    derived = transformed.map(lambda image: image[..., 0], "image", into="mask")
    row = derived.with_masks("image", "mask", per_object=False).random_flip("image", 1)[0]
    assert np.array_equal(row["mask"], row["image"][..., 0])


def test_annotations_can_be_bound_after_color_steps_and_rebound():
    frame = create_image_frame(boxes=[[1, 2, 3, 4]]).random_hsv("image").resize("image", 20).with_boxes("image")
    frame = frame.random_flip("image", 1).with_boxes("image", min_visibility=0.5)
    assert frame[0]["boxes"].tolist() == [[27, 2, 29, 4]]


def test_skipped_mosaic_excludes_partner_objects_without_boxes():
    frame = create_image_frame(keypoints=np.array([[[5.0, 6, 2]]]), masks=np.ones((1, 20, 30), bool))
    mixed = frame.with_keypoints("image").with_masks("image").mosaic("image", 30, p={0: 1, 1: 0})
    assert len(mixed.epoch(0)[0]["keypoints"]) == len(mixed.epoch(0)[0]["masks"]) == 4
    row = mixed.epoch(1)[0]
    assert row["keypoints"].tolist() == [[[20, 26, 2]]]
    assert row["masks"].sum(axis=(1, 2)).tolist() == [600]


def test_annotations_of_differently_augmented_frames_are_transformed_after_concat():
    def create_annotated_frame(boxes, points):
        return create_image_frame(boxes=boxes, keypoints=points).with_boxes("image").with_keypoints("image")

    objects = create_annotated_frame([[0, 0, 30, 20]], np.ones((1, 2, 3)))
    parts = objects.random_affine("image", degrees=(20, 40)), objects.resize("image", 20)
    concatenated = parts[0].concat(parts[1], create_annotated_frame([], []).resize("image", 20)).shuffle().epoch(0)
    for before, after in zip(concatenated, concatenated.random_flip("image", 1), strict=True):
        mirrored = np.abs([30, 0, 30, 0] - before["boxes"][:, [2, 1, 0, 3]])
        np.testing.assert_allclose(after["boxes"], mirrored, atol=1e-4)
    assert all(len(row["boxes"]) == len(row["keypoints"]) for row in concatenated.mosaic("image", 16))


def test_to_source_inverts_transforms_of_one_concat_part():
    row = create_image_frame().resize("image", 10).concat(create_image_frame()).resize("image", 5)[0]
    assert to_source(np.array([[0.0, 0, 7, 5]]), row).tolist() == [[0, 0, 30, 20]]


def test_concat_does_not_promote_uint8_images_to_float():
    concatenated = create_image_frame(2).concat(create_image_frame(2, np.float32)).options(workers=0)
    assert [row["image"].dtype for row in concatenated] == [np.uint8, np.uint8, np.float32, np.float32]
    with pytest.raises(InputError, match="uint8"):
        concatenated.batch(4)[0]


def test_concatenated_datasets_are_evaluated_together_unless_ids_collide(tmp_path):
    first = build_detection_frame(tmp_path, 2)
    other = json.loads((tmp_path / "a.json").read_text())
    other["images"] = [other["images"][0] | {"id": 9}]
    other["annotations"] = [{"id": 1, "image_id": 9, "category_id": 2, "bbox": [1, 1, 9, 9]}]
    (tmp_path / "b.json").write_text(json.dumps(other))
    concatenated = first.concat(DataFrame.from_coco(tmp_path / "b.json", images=tmp_path))
    evaluator = Evaluator(concatenated)
    for row in concatenated:
        evaluator.update([row["image_id"]], [row["boxes"]], [np.ones(len(row["boxes"]))], [row["labels"]])
    report = evaluator.compute()
    assert (report.images, report.ap) == (3, pytest.approx(1))
    assert first.concat(build_detection_frame(tmp_path, 2)).annotations is None


def test_concatenated_untransformed_frames_can_be_exported(tmp_path):
    first = build_detection_frame(tmp_path).read_image("path")
    other = build_detection_frame(tmp_path).read_image("path")
    first.concat(other).to_coco(tmp_path / "out.json")
    assert len(json.loads((tmp_path / "out.json").read_text())["annotations"]) == 2


def test_derived_frames_inherit_the_epoch_of_a_schedule():
    frame = create_image_frame().resize("image", {0: (4, 4), 3: (8, 8)})
    frame.set_epoch(3)
    assert frame.select("image").batch(2)[0]["image"].shape == (2, 3, 8, 8)


@pytest.mark.parametrize("workers", [0, 2])
def test_recreated_data_loader_advances_the_epoch(workers):
    frame = build_range_frame(20).shuffle()
    for epoch in range(2):
        loader = DataLoader(frame.batch(4).to_dataset(), batch_size=None, num_workers=workers)
        assert_rows_equal(list(loader), list(frame.batch(4).epoch(epoch)))
    assert read_epoch(pickle.loads(pickle.dumps(frame))) == read_epoch(frame.epoch(2))
    assert read_epoch(frame) == read_epoch(frame.epoch(2))


def test_state_dict_tracks_a_data_loader_or_raises():
    frame = build_range_frame(20).shuffle()
    next(iter(DataLoader(frame.to_dataset(), batch_size=4)))
    state = frame.state_dict()
    assert (state["epoch"], state["position"]) == (0, 4)
    frame.load_state_dict(state)
    remaining_rows = DataLoader(frame.to_dataset(), batch_size=None, num_workers=2)
    assert read_epoch(frame.epoch(0))[4:] == [row["x"] for row in remaining_rows]
    with pytest.raises(InputError, match=r"DataLoader.*set_epoch"):
        frame.state_dict()
    frame.set_epoch(3)
    assert frame.state_dict()["epoch"] == 3


def test_rows_with_no_objects_pad_to_boxes():
    padded = create_image_frame(boxes=[]).with_boxes("image").pad("boxes", 3)
    assert padded.batch(2)[0]["boxes"].shape == (2, 3, 4)


def test_labels_of_different_lengths_cannot_be_mixed():
    frame = create_image_frame(1, label=[0]).concat(create_image_frame(1, label=[0, 1]))
    with pytest.raises(InputError, match="one length"):
        frame.mixup("image")[0]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_cropping_and_mirroring_keep_every_value(layout, channels):
    floats = np.random.default_rng(0).normal(size=(6, 9, 70, channels)).astype(np.float32)
    floats[:, 3, 5], floats[:, 4, 6] = np.nan, np.inf
    for stack in (floats, floats.view(np.uint8)[..., :channels].copy()):
        frame = DataFrame({"image": stack, "row": range(6)}).shuffle().center_crop("image", (5, 66))
        for mirrored in (False, True):
            batch = frame.random_flip("image", p=float(mirrored)).batch(6, layout)[0]
            actual = batch["image"].permute(0, 2, 3, 1) if layout == "NCHW" else batch["image"]
            np.testing.assert_array_equal(actual, stack[batch["row"], 2:7, 2:68][:, :, :: -1 if mirrored else 1])


def test_batch_rejects_mixed_uint8_and_float_images():
    images = [np.zeros((2, 2, 3), np.uint8), np.zeros((2, 2, 3), np.float32)]
    with pytest.raises(InputError, match="uint8 in row 0 but float32 in row 1"):
        DataFrame({"image": images}).batch(2, "NHWC")[0]
