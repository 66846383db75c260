"""Boxes, keypoints and masks stay aligned with the pixels under geometric transforms."""

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame, to_source, to_targets
from feedframe.ops import InputError

# Each object is a rectangle in one channel on a black background, so that thresholding recovers its pixels.
OBJECT_COUNT = 3


def create_rectangle_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    columns = {name: [] for name in ("image", "boxes", "labels", "keypoints", "masks", "map", "source_row")}
    for row in range(row_count):
        size = rng.integers(90, 140, 2)
        masks, boxes = np.zeros((OBJECT_COUNT, *size), bool), []
        for mask in masks:
            top, left = rng.integers(0, size - 50)
            bottom, right = np.array([top, left]) + rng.integers(25, 50, 2)
            mask[top:bottom, left:right] = True
            boxes.append([left, top, right, bottom])
        boxes = np.array(boxes, np.float32)
        centers = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, np.full(OBJECT_COUNT, 2)])
        image = masks.transpose(1, 2, 0) * np.uint8(255)
        values = (
            image,
            boxes,
            np.arange(OBJECT_COUNT),
            centers[:, None],
            masks,
            masks[0] * np.uint8(7),
            [row] * OBJECT_COUNT,
        )
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    frame = DataFrame(columns, seed=seed).with_boxes("image", "boxes", ["labels", "source_row"])
    return frame.with_keypoints("image").with_masks("image").with_masks("image", "map", per_object=False)


STEPS = [
    lambda frame: frame.resize("image", (150, 110)),
    lambda frame: frame.letterbox("image", 128),
    lambda frame: frame.center_crop("image", (100, 150)),
    lambda frame: frame.random_crop("image", 90, padding=8),
    lambda frame: frame.random_resized_crop("image", 120, scale=(0.6, 1)),
    lambda frame: frame.random_flip("image"),
    lambda frame: frame.random_flip("image", vertical=True),
    lambda frame: frame.random_affine("image", degrees=180, translate=0.1, scale=(0.8, 1.2), shear=10),
    lambda frame: frame.random_affine("image", degrees=30, size=100),
    lambda frame: frame.random_jitter("image", 110, (100, 130), aspect_ratio=0.2, symmetric=True, offset=4),
]


def threshold_image(image):
    """Return the object pixels. The threshold excludes gray padding."""
    return image > (0.75 * 255 if image.dtype == np.uint8 else 0.75)


def compute_bounding_box(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def assert_object_aligned(foreground, box, point, mask):
    # A rotated corner narrows to less than a pixel, so the box may extend slightly beyond the mask.
    np.testing.assert_allclose(box, compute_bounding_box(mask), atol=4)
    ys, xs = np.nonzero(mask)
    assert (np.array([xs.min(), ys.min()]) + 0.5 >= box[:2] - 0.01).all()
    assert (np.array([xs.max(), ys.max()]) + 0.5 <= box[2:] + 0.01).all()
    assert (mask & ~foreground).sum() <= 2.5 * (box[2:] - box[:2]).sum(), "only the antialiased border may differ"
    x, y, visibility = point
    if visibility and (np.array([x, y]) >= box[:2] + 3).all() and (np.array([x, y]) <= box[2:] - 3).all():
        assert mask[int(y) - 1 : int(y) + 2, int(x) - 1 : int(x) + 2].any()


@pytest.mark.parametrize("seed", range(40))
def test_annotations_stay_aligned_under_random_step_sequences(seed):
    rng = np.random.default_rng(seed)
    frame = create_rectangle_frame(4, seed)
    for index in rng.integers(len(STEPS), size=rng.integers(1, 5)):
        frame = STEPS[index](frame)
    checked_count = 0
    for row in frame:
        foreground = threshold_image(row["image"])
        assert row["masks"].dtype == bool
        assert set(np.unique(row["map"])) <= {0, 7, 255}
        objects = zip(row["labels"], row["boxes"], row["keypoints"], row["masks"], strict=True)
        for label, box, (point,), mask in objects:
            assert_object_aligned(foreground[..., label], box, point, mask)
            assert (foreground[..., label] & ~mask).sum() <= (box[2:] - box[:2]).sum()
            assert label or (mask == (row["map"] == 7)).all()
            checked_count += 1
    assert checked_count


@pytest.mark.parametrize("seed", range(4))
def test_mosaic_includes_annotations_of_all_four_images(seed):
    mosaic = create_rectangle_frame(20, seed).shuffle().mosaic("image", 128)
    frame = mosaic.random_affine("image", degrees=10 * (seed % 2), scale=(0.7, 1.2), size=200).random_flip("image")
    assert {len(set(row["source_row"])) for row in mosaic} <= {3, 4}
    for row in frame:
        foreground = threshold_image(row["image"])
        for label, box, (point,), mask in zip(row["labels"], row["boxes"], row["keypoints"], row["masks"], strict=True):
            assert_object_aligned(foreground[..., label], box, point, mask)
        assert (row["map"] == 7)[row["masks"][row["labels"] == 0].any(axis=0)].all()
        assert (row["image"][row["map"] == 255] == 128).all()


def test_mosaic_probability_schedule_applies_at_its_start_epoch():
    frame = create_rectangle_frame(8, 0).mosaic("image", 64, p={0: 1.0, 2: 0.0}).random_affine("image", size=64)
    for epoch in range(4):
        rows = list(frame)
        is_unmixed = all(row["source_row"].tolist() == [index] * OBJECT_COUNT for index, row in enumerate(rows))
        assert is_unmixed == (epoch >= 2)
        assert {row["image"].shape for row in rows} == {(64, 64, 3)}


def test_mosaic_decodes_each_file_once(tmp_path, decoded_jpegs):
    for index in range(64):
        Image.new("RGB", (40, 30)).save(tmp_path / f"{index}.jpg")
    list(DataFrame.from_folder(tmp_path).shuffle().read_image("path").mosaic("image", 32).batch(32))
    assert len(decoded_jpegs) == 64


def test_mixup_keeps_the_boxes_of_both_images():
    frame = create_rectangle_frame(6, 0).drop("map").letterbox("image", 64)
    for p, image_count in ((1, 2), (0, 1)):
        for row in frame.mixup("image", alpha=32, p=p):
            assert len(set(row["source_row"])) == image_count
            assert len(row["boxes"]) == len(row["masks"]) == image_count * OBJECT_COUNT


def create_single_row_frame(size, **columns):
    rows = {name: [np.array(value)] for name, value in columns.items()}
    return DataFrame({"image": [np.zeros((*size, 3), np.uint8)], **rows})


def test_crop_clips_boxes_or_drops_them_with_their_fields():
    boxes = [[30, 30, 50, 50], [0, 40, 30, 60], [0, 0, 27, 27], [80, 80, 90, 90]]
    frame = create_single_row_frame((100, 100), boxes=boxes, labels=[1, 2, 3, 4], names=["a", "b", "c", "d"])
    batch = frame.with_boxes("image", "boxes", ["labels", "names"]).center_crop("image", 50).batch(1)[0]
    assert batch["boxes"][0].tolist() == [[5, 5, 25, 25], [0, 15, 5, 35]]
    assert (batch["labels"][0].tolist(), batch["names"][0]) == ([1, 2], ["a", "b"])


def test_bounding_box_is_computed_once_after_several_rotations():
    frame = create_single_row_frame((200, 200), boxes=[[80, 90, 120, 110]]).with_boxes("image")
    for _ in range(4):
        frame = frame.random_affine("image", degrees=(22.5, 22.5))
    np.testing.assert_allclose(frame[0]["boxes"], [[90, 80, 110, 120]], atol=1e-4)


def test_flip_swaps_keypoint_pairs_and_crop_clears_visibility():
    frame = create_single_row_frame((10, 20), keypoints=[[[0.5, 1, 2], [4, 2, 1], [10, 3, 2]]])
    flipped = frame.with_keypoints("image", flip_pairs=[(0, 1)]).random_flip("image", 1)
    assert flipped[0]["keypoints"].tolist() == [[[16, 2, 1], [19.5, 1, 2], [10, 3, 2]]]
    assert flipped.random_flip("image", 1)[0]["keypoints"].tolist() == frame[0]["keypoints"].tolist()
    assert flipped.center_crop("image", (10, 14))[0]["keypoints"][0, :, 2].tolist() == [1, 0, 2]


def test_fields_with_mismatched_length_are_rejected():
    frame = (
        create_single_row_frame((9, 9), boxes=[[0, 0, 5, 5]], labels=[1, 2]).with_boxes("image").random_flip("image")
    )
    with pytest.raises(InputError, match="1 boxes, but 2 entries in 'labels'"):
        frame[0]


def test_to_source_inverts_geometric_transforms():
    source = create_rectangle_frame(5, 0)
    frame = source.resize("image", (70, 200)).random_flip("image").letterbox("image", 96).batch(5, ragged="map")
    batch = frame[0]
    torch.testing.assert_close(
        torch.stack(to_source(batch["boxes"], batch)), torch.tensor(np.array(source.column("boxes")))
    )
    with pytest.raises(InputError, match="mixed image"):
        to_source([np.zeros((0, 4))], source.mosaic("image", 32).random_flip("image").batch(1)[0])


@pytest.mark.parametrize(("mode", "max_value"), [("P", 200), ("L", 254), ("I;16", 40000)])
def test_read_mask_keeps_index_values_and_pads_with_255(tmp_path, mode, max_value):
    values = np.array([[0, 1], [2, max_value]], np.uint16 if max_value > 255 else np.uint8)
    image = Image.fromarray(values)
    if mode == "P":
        image.putpalette(list(range(255, -1, -1)) * 3)
    image.save(tmp_path / "a.png")
    frame = (
        create_single_row_frame((2, 2))
        .map(lambda _: "a", "image", into="id")
        .read_mask("id", pattern=f"{tmp_path}/{{}}.png")
    )
    batch = frame.resize("image", 4).center_crop("image", 6).batch(1)[0]
    expected = np.pad(np.kron(values, np.ones((2, 2), int)), 1, constant_values=255)
    assert batch["mask"].tolist() == [expected.tolist()]


def test_torchvision_trains_on_a_ragged_batch():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    frame = create_rectangle_frame(2, 0).select("image", "boxes", "labels").random_resized_crop("image", 64)
    batch = frame.batch(2, dtype=torch.float32)[0]
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=1 + OBJECT_COUNT)
    with torch.no_grad():
        assert all(loss.isfinite() for loss in model(batch["image"], to_targets(batch, label_offset=1)).values())


def test_pad_stacks_boxes_and_returns_counts():
    frame = (
        create_single_row_frame((9, 9), boxes=[[0, 0, 5, 5]], labels=[4]).with_boxes("image").random_flip("image", 1)
    )
    padded = frame.pad("boxes", 2, lengths="count").pad("labels", 2, value=-1)
    batch = padded.batch(1)[0]
    assert batch["boxes"].tolist() == [[[4, 0, 9, 5], [0, 0, 0, 0]]]
    assert (batch["labels"].tolist(), batch["count"].tolist()) == ([[4, -1]], [1])
    with pytest.raises(InputError, match="pad them after the last geometric step"):
        padded.random_flip("image")


def test_chunk_supports_masks_of_different_dtypes_and_counts():
    rng, dtypes = np.random.default_rng(0), (bool, np.uint8, np.float32, np.int64)
    masks = [rng.integers(0, 300, (row % 3, 8 + row, 9)).astype(dtypes[row % 4]) for row in range(12)]
    images = [np.zeros((*mask.shape[1:], 3), np.uint8) for mask in masks]
    frame = DataFrame({"image": images, "masks": masks}).with_masks("image").random_flip("image", p=1)
    for row, source_masks in zip(frame.random_flip("image", p=1, vertical=True), masks, strict=True):
        np.testing.assert_array_equal(row["masks"], source_masks[:, ::-1, ::-1], strict=True)


def create_mask_frame(masks):
    return DataFrame({"image": np.zeros((len(masks), 8, 8, 3), np.uint8), "masks": masks}).with_masks("image")


def test_mosaic_rejects_masks_of_different_dtypes():
    frame = create_mask_frame([np.ones((1, 8, 8), dtype) for dtype in (np.int32, np.float32) * 2]).mosaic("image", 8)
    with pytest.raises(InputError, match="'masks' are float32 and int32"):
        list(frame)


def test_mask_size_error_reports_the_row():
    frame = create_mask_frame([np.ones((1, side, side), bool) for side in (8, 8, 5, 8)]).random_flip("image")
    with pytest.raises(InputError, match=r"row 2: .*\(1, 5, 5\)"):
        list(frame)


def test_show_renders_masks_stored_as_lists(tmp_path):
    create_mask_frame([[np.ones((8, 8), bool)], []]).show(2, tmp_path / "sheet.png")
    assert np.ptp(np.asarray(Image.open(tmp_path / "sheet.png").convert("RGB")), axis=2).max() > 30


def test_mixup_default_alpha_with_boxes_keeps_both_images_visible():
    images = np.repeat(np.uint8([0, 255] * 100), 12).reshape(200, 2, 2, 3)
    frame = DataFrame({"image": images, "boxes": np.tile([0.0, 0, 2, 2], (200, 1, 1))}).with_boxes("image")
    levels = frame.mixup("image").column("image")[:, 0, 0, 0]
    blended = levels[(levels > 0) & (levels < 255)]
    assert len(blended) > 80 and blended.min() > 50 and blended.max() < 205
