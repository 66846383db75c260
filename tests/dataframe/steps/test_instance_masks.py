"""Instance masks under geometric steps: rasterization after the last step, refitted boxes and `to_source`."""

import pickle

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_dilation, binary_erosion

from feedframe.dataframe import DataFrame, to_source
from feedframe.dataframe.values import vector_masks
from feedframe.ops import InputError
from feedframe.ops.image.recipe import Recipe
from tests.dataframe.steps.test_annotation_transforms import compute_bounding_box, create_single_row_frame
from tests.support.shape_datasets import write_shape_dataset

STEPS = [
    lambda frame: frame.resize("image", (70, 90)),
    lambda frame: frame.letterbox("image", 96),
    lambda frame: frame.center_crop("image", (44, 120)),
    lambda frame: frame.random_crop("image", 44, padding=8),
    lambda frame: frame.random_flip("image").random_flip("image", vertical=True),
    lambda frame: frame.random_affine("image", degrees=180, translate=0.2, scale=(0.8, 1.2), shear=10),
    lambda frame: frame.mosaic("image", 80, p=0.7),
]


def read_shapes(root, seed=0):
    write_shape_dataset(root, seed=seed)
    return DataFrame.from_annotations(root, masks=True, keypoints=True).read_image("path")


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    return read_shapes(tmp_path_factory.mktemp("shapes"))


def assert_same_region(actual, expected):
    """The masks may differ near their borders, because only arrays are resampled."""
    for first, second in ((actual, expected), (expected, actual)):
        assert not (binary_erosion(first, iterations=2) & ~binary_dilation(second)).any()


@pytest.mark.parametrize("seed", range(20))
def test_polygons_match_transformed_arrays(frame, seed):
    rng = np.random.default_rng(seed)
    frames = [frame, frame.map(np.copy, "masks")]
    frames = [variant.with_masks("image", refit_boxes=False) for variant in frames]
    for index in rng.choice(len(STEPS), size=3, replace=False):
        frames = list(map(STEPS[index], frames))
    pairs = [pair for rows in zip(*frames, strict=True) for pair in zip(*(row["masks"] for row in rows), strict=True)]
    for actual, expected in pairs:
        assert_same_region(actual, expected)
    assert sum((actual & expected).sum() for actual, expected in pairs) >= 0.8 * sum(pair[1].sum() for pair in pairs)


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("edited_column", [None, "labels", "boxes"])
def test_rotated_boxes_equal_mask_bounds_and_no_mask_is_empty(frame, is_array, edited_column):
    frame = (frame.map(np.copy, "masks") if is_array else frame).with_boxes("image", min_visibility=0)
    frame = frame.repeat(4).random_crop("image", 30)
    frame = frame.map(np.copy, edited_column) if edited_column else frame
    frame = frame.random_flip("image").mosaic("image", 40).random_affine("image", degrees=(20, 40), size=40)
    assert np.array_equal(frame.select("boxes")[3]["boxes"], frame[3]["boxes"])
    for row in frame:
        assert len({len(row[name]) for name in ("boxes", "labels", "area", "masks", "keypoints")}) == 1
        assert row["boxes"].tolist() == list(map(compute_bounding_box, row["masks"]))


def test_crop_refits_only_clipped_boxes_and_drops_objects_without_pixels():
    masks = np.zeros((3, 20, 20), np.uint8)
    masks[0, :4], masks[1, :, 8], masks[1, 0], masks[2, 7:9, 7:9] = 1, 1, 1, 1
    boxes = [[0, 0, 20, 20], [0, 0, 20, 20], [6.5, 6.5, 9.5, 9.5]]
    frame = create_single_row_frame((20, 20), boxes=boxes, labels=[0, 1, 2], masks=masks).with_boxes("image")
    row = frame.with_masks("image").center_crop("image", 10)[0]
    assert (row["labels"].tolist(), row["boxes"].tolist()) == ([1, 2], [[3, 0, 4, 10], [1.5, 1.5, 4.5, 4.5]])
    assert np.array_equal(row["masks"], masks[1:, 5:15, 5:15])
    assert len(frame.with_masks("image", refit_boxes=False).center_crop("image", 10)[0]["boxes"]) == 3


def test_each_chunk_is_measured_once_and_rasterized_once(frame, monkeypatch):
    calls, rasterize = [], vector_masks.rasterize_shapes
    monkeypatch.setattr(vector_masks, "rasterize_shapes", lambda *args: calls.append(args[-1]) or rasterize(*args))
    batch = frame.mosaic("image", 64).random_affine("image", size=64).random_flip("image").batch(6)[0]
    assert [output.size for output in calls if output is not None] == [sum(map(torch.numel, batch["masks"]))]
    assert len(calls) == 2
    assert np.shares_memory(calls[-1], batch["masks"][0].numpy())


def test_large_masks_are_writable_and_independent_between_batches(frame):
    batches = frame.resize("image", (1000, 2000)).select("masks").batch(2)
    batches[0]["masks"][0].fill_(True)
    assert batches[0]["masks"][0].sum() == pytest.approx(400 * frame[0]["masks"].sum(), rel=0.03)


@pytest.mark.parametrize("is_array", [False, True])
def test_stride_reduces_masks_but_not_boxes(frame, is_array):
    frame = frame.map(np.copy, "masks") if is_array else frame

    def augment(frame):
        return frame.resize("image", (200, 402)).random_affine("image", degrees=30)

    variants = (
        augment(frame),
        augment(frame.with_masks("image", stride=3)),
        augment(frame).with_masks("image", stride=3),
    )
    for full, early, late in zip(*variants, strict=True):
        assert early["masks"].shape == (len(full["masks"]), 67, 134)
        assert np.array_equal(early["masks"], late["masks"]) and np.array_equal(early["boxes"], full["boxes"])
        for actual, expected in zip(early["masks"], full["masks"][:, 1::3, 1::3], strict=True):
            assert (actual != expected).sum() < 0.05 * expected.sum()
    assert variants[1].show(2, size=64).size


def test_stride_renders_arrays_at_full_resolution_one_row_at_a_time(frame, monkeypatch):
    shapes, render = [], Recipe.render
    monkeypatch.setattr(Recipe, "render", lambda *args: shapes.append(args[1].shape) or render(*args))
    frame = frame.map(np.copy, "masks").with_masks("image", stride=4).resize("image", (200, 200))
    assert frame.select("masks").batch(6)[0]["masks"][0].shape == (3, 50, 50)
    assert max(count for count, height, *_ in shapes if height == 200) == 3


@pytest.mark.parametrize("is_array", [False, True])
def test_concat_retains_the_masks_of_each_dataset(frame, tmp_path, is_array):
    other = read_shapes(tmp_path, seed=1)
    other = other.map(np.copy, "masks") if is_array else other
    expected = {row["image_id"]: row["masks"] for part in (frame, other) for row in part}
    parts = [part.random_flip("image", 1) for part in (frame, other)]
    for row in pickle.loads(pickle.dumps(parts[0].concat(parts[1]).shuffle().random_flip("image", 1))):
        # The rounding of polygon edges is not exactly symmetric under a flip.
        assert (row["masks"] != expected[row["image_id"]]).sum(axis=(1, 2)).max(initial=0) <= 10


def test_oversized_masks_are_rejected(frame):
    with pytest.raises(InputError, match="limit"):
        frame.resize("image", 50_000).select("masks")[0]


@pytest.mark.parametrize("stride", [1, 4])
def test_to_source_inverts_masks(frame, stride):
    batch = frame.with_masks("image", stride=stride).random_flip("image").letterbox("image", 401).batch(6)[0]
    for masks in (
        batch["masks"],
        [masks.float() for masks in batch["masks"]],
        [masks * 300 for masks in batch["masks"]],
    ):
        for actual, source, row in zip(to_source(masks, batch), masks, frame, strict=True):
            assert (actual.dtype, actual.shape) == (source.dtype, row["masks"].shape)
            assert ((actual > 0.5).numpy() != row["masks"]).sum() <= 0.04 * row["masks"].sum()


def test_to_source_interpolates_logits_and_fills_cropped_regions():
    row = create_single_row_frame((8, 16)).center_crop("image", 8)[0]
    logits = np.tile(np.float32([-6, -2, 2, 6]), (1, 4, 1))
    assert to_source(logits, row)[0].tolist() == [[0] * 4 + [-6, -5, -3, -1, 1, 3, 5, 6] + [0] * 4] * 8


def test_to_source_inverts_keypoints_and_their_flip_pairs(frame):
    batch = frame.random_flip("image", 1).letterbox("image", 64).batch(6)[0]
    with pytest.raises(InputError, match="flip_pairs="):
        to_source(batch["keypoints"], batch)
    keypoints = to_source(batch["keypoints"], batch, flip_pairs=frame.keypoint_schema.flip_pairs)
    for actual, row in zip(keypoints, frame, strict=True):
        np.testing.assert_allclose(actual, row["keypoints"], atol=1e-4)


def test_show_connects_the_visible_keypoints_of_the_skeleton():
    frame = create_single_row_frame((64, 64), keypoints=[[[4, 4, 2], [60, 4, 2], [4, 60, 0]]])
    plain, connected = (frame.with_keypoints("image", skeleton=pairs).show(size=64) for pairs in ([], [(0, 1), (0, 2)]))
    changed_rows, changed_columns, _ = np.nonzero(np.asarray(plain) != np.asarray(connected))
    assert np.ptp(changed_columns) > 50 and np.ptp(changed_rows) < 10
