import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from scipy import ndimage, stats
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedframe.dataframe import DataFrame, to_source
from feedframe.ops.errors import InputError

HEIGHT, WIDTH = 60, 84
START_POINTS = np.array([[0, 0], [WIDTH - 1, 0], [WIDTH - 1, HEIGHT - 1], [0, HEIGHT - 1]], float)
BOXES = np.array([[10, 8, 50, 40], [40, 20, 80, 55]], np.float32)


def create_frame(row_count, **columns):
    """Each row has the same smooth image, with keypoints at torchvision's start points."""
    noise = np.random.default_rng(0).random((HEIGHT, WIDTH, 3))
    image = np.clip(128 + 600 * (ndimage.gaussian_filter(noise, (1.5, 1.5, 0)) - 0.5), 0, 255).astype(np.uint8)
    columns = {"image": image, "keypoints": START_POINTS[None], **columns}
    return DataFrame({name: [value] * row_count for name, value in columns.items()}, seed=3).with_keypoints("image")


def test_perspective_matches_torchvision():
    label_map = np.kron(np.arange(35, dtype=np.uint8).reshape(5, 7), np.ones((12, 12), np.uint8))
    source = create_frame(6, mask=label_map).with_masks("image", "mask", per_object=False)
    image = torch.from_numpy(source[0]["image"]).permute(2, 0, 1)
    with_boxes = create_frame(6, boxes=BOXES, keypoints=np.zeros((2, 1, 2))).with_boxes("image")
    frames = [frame.random_perspective("image", antialias=False, fill=0, p=1) for frame in (source, with_boxes)]
    for row, box_row in zip(*frames, strict=True):
        points = START_POINTS.astype(int).tolist(), np.rint(row["keypoints"][0]).astype(int).tolist()
        expected = v2.functional.perspective(image, *points).permute(1, 2, 0).numpy()
        # torchvision blends the fill into the edge pixels.
        is_interior = ndimage.binary_erosion(row["mask"] != 255, iterations=2)
        assert is_interior.mean() > 0.2
        np.testing.assert_allclose(row["image"][is_interior], expected[is_interior], atol=1)
        assert not row["image"][row["mask"] == 255].any()
        expected_map = v2.functional.perspective(tv_tensors.Mask(label_map), *points, fill=255).numpy()
        assert (row["mask"] != expected_map).mean() < 0.005  # Pixel centers that lie on a boundary.
        boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(HEIGHT, WIDTH))
        np.testing.assert_allclose(box_row["boxes"], v2.functional.perspective(boxes, *points), atol=1e-2)


def test_perspective_corners_are_distributed_as_in_torchvision():
    frame = create_frame(1200).random_perspective("image", 0.6).select("keypoints")
    corners = np.rint([row["keypoints"][0] for row in frame])
    is_applied = (corners != START_POINTS).any(axis=(1, 2))
    assert is_applied.mean() == pytest.approx(0.5, abs=0.05)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = np.array([v2.RandomPerspective.get_params(WIDTH, HEIGHT, 0.6)[1] for _ in range(600)])
    actual, expected = corners[is_applied].reshape(-1, 8), expected.reshape(-1, 8)
    assert stats.ks_2samp(actual, expected).pvalue.min() > 1e-3
    np.testing.assert_array_equal([actual.min(0), actual.max(0)], [expected.min(0), expected.max(0)])


def test_perspective_antialiases_where_it_shrinks():
    stripes = np.tile(np.array([0, 255], np.uint8), (HEIGHT, WIDTH // 2))[..., None].repeat(3, axis=2)
    frame = DataFrame({"image": [stripes] * 8})
    smooth, aliased = (
        frame.random_perspective("image", antialias=antialias, p=1).resize("image", 20, antialias=antialias)
        for antialias in (True, False)
    )
    assert np.std(smooth.column("image")) < 10 < 30 < np.std(aliased.column("image"))


def test_jpeg_files_give_the_same_pixels_as_arrays(tmp_path):
    """Decoding only a region, or at a reduced scale, must account for the perspective and the turns."""
    Image.fromarray(create_frame(1)[0]["image"]).resize((400, 300)).save(tmp_path / "a.jpg")
    files = DataFrame({"path": [str(tmp_path / "a.jpg")] * 12}).read_image("path")
    actual, expected = (
        frame.random_resized_crop("image", 150, scale=(0.3, 0.4))
        .random_perspective("image")
        .random_rotate90("image")
        .random_crop("image", 60)
        .column("image")
        for frame in (files, DataFrame({"image": files.column("image")}))
    )
    np.testing.assert_array_equal(actual, expected)


def test_to_source_inverts_perspective():
    label_map = np.zeros((HEIGHT, WIDTH), np.uint8)
    label_map[10:40, 20:70] = 1
    frame = create_frame(4, mask=label_map).with_masks("image", "mask", per_object=False, fill=0)
    for row in frame.random_perspective("image", p=1).random_rotate90("image").resize("image", (150, 150)):
        np.testing.assert_allclose(to_source(row["keypoints"], row)[0], START_POINTS, atol=1e-3)
        assert (to_source(row["mask"][None] > 0, row)[0] != label_map).mean() < 0.01
        np.testing.assert_array_equal(to_source(np.array([[0.0, 0, 150, 150]]), row).round(), [[0, 0, WIDTH, HEIGHT]])


@pytest.mark.parametrize("is_rle", [False, True], ids=["polygon", "rle"])
def test_dataset_masks_follow_perspective_beyond_its_horizon(tmp_path, is_rle):
    """The polygon extends far outside the crop, so that some of its vertices are behind the camera."""
    polygon = [5.0, 10, 395, 180, 390, 390, 200, 205, 10, 380]
    pixels = coco_mask.decode(coco_mask.frPyObjects([polygon], 400, 400))[..., 0]
    Image.fromarray(pixels * 255).save(tmp_path / "a.png")
    rle = {"size": [400, 400], "counts": coco_mask.encode(np.asfortranarray(pixels))["counts"].decode()}
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 10, 390, 380]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 400, "width": 400}],
        "annotations": [annotation | {"segmentation": rle if is_rle else [polygon]}],
        "categories": [{"id": 1, "name": "shape"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    frame = DataFrame.from_coco(tmp_path / "coco.json", images=tmp_path, masks=True).read_image("path")
    frame = frame.with_boxes("image", min_visibility=0).center_crop("image", 64).repeat(24)
    for row in frame.random_perspective("image", 0.6, fill=0, p=1).random_rotate90("image"):
        (mask,), gray = row["masks"], row["image"][..., 0]
        assert not ndimage.binary_erosion(mask != (gray > 127), np.ones((2, 2))).any()
        assert (mask != (gray > 127)).mean() < 0.02 < mask.mean()


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2), (40, 30)])
def test_maximum_distortion_gives_finite_results(size):
    boxes = np.array([[-50, -50, 90, 90]], np.float32)
    frame = DataFrame({"image": np.full((60, *size, 3), 200, np.uint8), "boxes": [boxes] * 60})
    for row in frame.with_boxes("image", min_visibility=0).random_perspective("image", 1, fill=0, p=1):
        assert set(np.unique(row["image"])) <= {0, 200}
        assert ((row["boxes"] > -1e-3) & (row["boxes"] < max(size) + 1e-3)).all()


@pytest.mark.parametrize(
    "step",
    [
        lambda frame: frame,
        lambda frame: frame.center_crop("image", (70, 50)).random_flip("image"),
        lambda frame: frame.resize("image", (25, 31)),
        lambda frame: frame.resize("image", (25, 31), interpolation="cubic"),
        lambda frame: frame.resize("image", (30, 42), interpolation="nearest"),
        lambda frame: frame.random_blur("image", p=1),
    ],
)
def test_rotate90_matches_numpy(step):
    label_map = np.arange(HEIGHT * WIDTH, dtype=np.int32).reshape(HEIGHT, WIDTH)
    source = create_frame(24)
    turn_counts = []
    for before, after in zip(step(source), step(source).random_rotate90("image", into="turned"), strict=True):
        turns = [np.rot90(before["image"], count).astype(int) for count in range(4)]
        # A fused bilinear filter may round differently.
        is_equal = [turn.shape == after["turned"].shape and abs(turn - after["turned"]).max() <= 1 for turn in turns]
        turn_counts.append(is_equal.index(True))
    assert set(turn_counts) == {0, 1, 2, 3}

    frame = create_frame(12, mask=label_map, keypoints=np.array([[[10.5, 20.5]]]))
    for row in frame.with_masks("image", "mask", per_object=False).random_rotate90("image"):
        x, y = row["keypoints"][0, 0].astype(int)
        assert row["mask"][y, x] == label_map[20, 10]
        assert any(np.array_equal(row["mask"], np.rot90(label_map, count)) for count in range(4))


@pytest.mark.parametrize("interpolation", ["bilinear", "cubic", "area", "nearest-exact"])
def test_resize_after_rotate90_equals_resize_of_rotated_pixels(interpolation):
    turned = create_frame(8).random_rotate90("image")
    actual, expected = (
        frame.resize("image", (12, 12), interpolation=interpolation).column("image")
        for frame in (turned, DataFrame({"image": turned.column("image")}))
    )
    np.testing.assert_allclose(actual, expected, atol=1)


def test_rotate90_turns_are_uniform_and_follow_a_schedule():
    frame = create_frame(800).random_rotate90("image", p={0: 1.0, 1: 0.0}).select("keypoints")
    first, second = (np.array([row["keypoints"][0, 0] for row in frame.epoch(epoch)]) for epoch in (0, 1))
    _, counts = np.unique(first, axis=0, return_counts=True)
    assert len(counts) == 4
    assert stats.chisquare(counts).pvalue > 1e-3
    assert not second.any()


def test_invalid_distortion_scale_is_rejected():
    with pytest.raises(InputError, match="distortion_scale must be a number between 0 and 1"):
        create_frame(1).random_perspective("image", 1.5)
