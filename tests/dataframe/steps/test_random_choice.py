"""`one_of` and `random_apply`. The expected rows come from the same steps without a branch."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chisquare

from feedframe.dataframe import DataFrame, RowError, to_source
from feedframe.ops import InputError
from feedframe.ops.image.recipe import Recipe
from tests.dataframe.steps.test_instance_masks import STEPS, read_shapes
from tests.support.cuda_simulation import parametrize_gpu, use_as_gpu
from tests.support.frame_fixtures import add_noise_column, build_detection_frame, build_range_frame, read_epoch
from tests.support.resume_assertions import assert_resumes_from_every_step, assert_rows_equal

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 20, 30, 3), np.uint8)


def add_tag(value, branch=lambda frame: frame):
    return lambda frame: branch(frame).map(lambda _: value, "x", into="tag")


def flip(frame):
    return frame.random_flip("image", p=1)


def build_image_frame(**columns):
    return DataFrame({"x": range(len(IMAGES)), "image": IMAGES, **columns})


def build_annotated_frame():
    rng, count = np.random.default_rng(1), len(IMAGES)
    boxes = [np.array([[1, 2, 7, 9], [12, 5, 28, 18], [20, 1, 29, 8]])[: index % 4] for index in range(count)]
    masks = [np.zeros((len(row), 20, 30), bool) for row in boxes]
    for row_masks, row_boxes in zip(masks, boxes, strict=True):
        for mask, (left, top, right, bottom) in zip(row_masks, row_boxes, strict=True):
            mask[top:bottom, left:right] = True
    frame = build_image_frame(
        boxes=boxes,
        labels=[np.arange(len(row)) for row in boxes],
        keypoints=[row.reshape(-1, 2, 2) for row in boxes],
        masks=masks,
        depth=rng.random((count, 20, 30), np.float32),
    )
    frame = frame.with_boxes("image").with_keypoints("image", flip_pairs=[(0, 1)]).with_masks("image")
    return frame.with_masks("image", "depth", per_object=False)


def assert_rows_match_their_branches(frame, branches, add_steps=lambda frame: frame):
    tagged = [add_tag(index, branch) for index, branch in enumerate(branches)]
    actual = list(add_steps(frame.one_of(*tagged)).epoch(0))
    expected = [list(add_steps(branch(frame)).epoch(0)) for branch in tagged]
    assert {row["tag"] for row in actual} == set(range(len(branches)))
    for index, row in enumerate(actual):
        expected_row = expected[row["tag"]][index]
        np.testing.assert_equal(dict(row), dict(expected_row))
        np.testing.assert_equal(dict(row.source_transforms), dict(expected_row.source_transforms))


def test_branches_are_selected_by_their_weights():
    frame = build_range_frame(6000).one_of(*map(add_tag, "abcd"), weights=[1, 0, 2, 3])
    first_epoch, second_epoch = read_epoch(frame, "tag"), read_epoch(frame, "tag")
    counts = Counter(first_epoch)
    assert chisquare([counts[tag] for tag in "acd"], [1000, 2000, 3000]).pvalue > 0.01
    assert first_epoch != second_epoch


def test_consecutive_and_nested_choices_are_independent():
    def add_bit(bit):
        return lambda frame: frame.map(lambda x: x + bit, "x")

    frame = DataFrame({"x": np.zeros(4000, int)}).random_apply(add_bit(1))
    frame = frame.random_apply(lambda outer: add_bit(2)(outer).random_apply(add_bit(2)), p=2 / 3)
    assert chisquare(np.bincount(read_epoch(frame), minlength=6)).pvalue > 0.01


def test_weights_and_p_follow_schedules():
    frame = build_range_frame(5).one_of(add_tag(0), add_tag(1), weights={0: [1, 0], 1: [0, 1]})
    frame = frame.random_apply(lambda f: f.map(lambda tag: tag + 10, "tag"), p=lambda epoch: epoch // 2)
    assert [read_epoch(frame, "tag") for _ in range(3)] == [[0] * 5, [1] * 5, [11] * 5]


def test_a_row_runs_only_its_own_branch_once():
    calls = []

    def create_branch(tag):
        return lambda frame: frame.map(lambda x: calls.append((int(x), tag)) or (tag, tag), "x", into=["tag", "copy"])

    frame = build_range_frame(100).one_of(create_branch(0), lambda f: f.one_of(create_branch(1), create_branch(2)))
    tags = read_epoch(frame.batch(16), "tag")
    assert sorted(calls) == list(enumerate(tags))
    calls.clear()
    assert read_epoch(frame.select("x")) == list(range(100))
    assert not calls


def test_an_error_in_a_branch_names_the_source_row():
    frame = build_range_frame(50).random_apply(lambda f: f.map(lambda x: 1 // int(x < 40), "x"))
    with pytest.raises(RowError, match=r"row 4\d: ZeroDivisionError"):
        list(frame)


def test_a_certain_branch_has_the_random_values_of_the_inline_steps():
    def augment(frame):
        return frame.random_resized_crop("image", 8).color_jitter("image", 0.4)

    frame = build_image_frame()
    actual = frame.random_apply(augment, p=1).random_flip("image")
    assert_rows_equal(list(actual.batch(8)), list(augment(frame).random_flip("image").batch(8)))


def test_images_and_annotations_match_the_inline_steps():
    branches = [
        lambda f: f.center_crop("image", 14),
        lambda f: flip(f).resize("image", (30, 24)),
        lambda f: f.letterbox("image", 16),
        lambda f: f,
    ]
    assert_rows_match_their_branches(build_annotated_frame(), branches, lambda f: f.resize("image", (10, 12)))


def test_boxes_are_bounded_once_after_rotations_inside_and_outside_a_branch():
    def rotate(degrees):
        return lambda frame: frame.random_affine("image", degrees=(degrees, degrees))

    frame = build_image_frame(boxes=[[[12, 8, 18, 12]]] * len(IMAGES)).with_boxes("image")
    assert_rows_match_their_branches(frame, [rotate(30), lambda f: f], rotate(-30))


def test_dataset_masks_remain_polygons(tmp_path):
    frame = read_shapes(tmp_path).repeat(3).map(len, "path", into="x")
    branches = [lambda f: f.center_crop("image", 40), lambda f: f.random_affine("image", degrees=(30, 30)), lambda f: f]
    assert_rows_match_their_branches(frame, branches, lambda f: f.resize("image", (150, 170)))


@pytest.mark.parametrize("seed", range(6))
def test_nested_branches_do_not_depend_on_the_other_rows_of_a_chunk(seed):
    rng = np.random.default_rng(seed)
    steps = [
        *STEPS[:-1],
        lambda f: f.rand_augment("image"),
        lambda f: f.color_jitter("image", contrast=0.5).random_blur("image"),
        lambda f: f.map(np.invert, "image", keeps_geometry=True),
        lambda f: f.map(np.copy, "boxes"),
        lambda f: f.random_apply(add_step),
        lambda f: f.one_of(add_step, add_step, add_step),
    ]

    def add_step(frame):
        return steps[rng.integers(len(steps))](frame)

    frame = add_step(add_step(build_annotated_frame().take(8)).one_of(add_step, add_step).random_apply(add_step))
    frame = frame.epoch(0)
    np.testing.assert_equal([dict(frame[index]) for index in range(8)], list(map(dict, frame)))


@parametrize_gpu
def test_the_gpu_renders_branches_and_views(device):
    def add_branches(frame):
        return frame.one_of(lambda f: flip(f).center_crop("image", 6), lambda f: f.random_crop("image", 6))

    frame = build_image_frame().take(4).multi_view("image", add_branches, lambda f: f.random_crop("image", 4)).epoch(0)
    with use_as_gpu(device):
        (batch,) = frame.batch(4, device=device)
    assert [view.device.type for view in batch["image"]] == [device] * 2
    torch.testing.assert_close(batch["image"], frame.batch(4)[0]["image"], check_device=False)


def test_steps_fuse_across_a_branch(tmp_path, monkeypatch):
    frame = build_detection_frame(tmp_path, 16).read_image("path").random_crop("image", 18)
    frame = frame.random_apply(lambda f: f.random_apply(flip).resize("image", 16)).resize("image", 8)
    monkeypatch.setattr(Recipe, "to_pixels", None)
    monkeypatch.setattr(Recipe, "with_shared_sources", None)
    assert [batch["image"].shape for batch in frame.batch(16)] == [(16, 3, 8, 8)]


def test_a_mapped_branch_does_not_change_the_other_rows():
    frame = build_image_frame().resize("image", (15, 20))
    frame = frame.random_apply(lambda f: f.map(lambda image: 255 - image, "image")).resize("image", (6, 9))
    rows = list(frame.epoch(0))
    np.testing.assert_equal([row["image"] for row in rows], [frame.epoch(0)[i]["image"] for i in range(len(rows))])
    with pytest.raises(InputError, match="no source transform"):
        to_source(np.zeros((1, 4)), rows[0])


def test_annotations_can_be_bound_after_color_branches_only():
    frame = build_image_frame(boxes=[[[0, 0, 4, 4]]] * len(IMAGES))
    bound = frame.random_apply(lambda f: f.random_hsv("image")).with_boxes("image")
    assert flip(bound)[0]["boxes"].tolist() == [[26, 0, 30, 4]]
    with pytest.raises(InputError, match="after the random"):
        frame.random_apply(lambda f: f.center_crop("image", 8)).with_boxes("image")


def test_cache_processes_and_batch_size_change_no_value(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(len(IMAGES))]
    for path, pixels in zip(paths, IMAGES, strict=True):
        Image.fromarray(pixels).save(path)

    def augment(frame):
        frame = frame.one_of(flip, lambda f: f.map(np.flipud, "image"), lambda f: f.random_apply(flip))
        return frame.random_crop("image", 8).select("image")

    def read_images(batches):
        return torch.cat([batch["image"] for batch in batches.epoch(0)])

    frame = DataFrame({"path": paths}).read_image("path")
    expected = read_images(augment(frame).batch(1))
    assert torch.equal(read_images(augment(frame.cache("image")).batch(24)), expected)
    assert torch.equal(read_images(augment(frame).batch(5).options(processes=1)), expected)


def test_resuming_is_exact():
    assert_resumes_from_every_step(
        lambda: build_range_frame(7).shuffle().one_of(add_noise_column, add_noise_column).batch(3)
    )


def test_explain_lists_the_steps_of_each_branch():
    text = build_image_frame().one_of(lambda f: f, lambda f: f.random_apply(flip, p=0.1)).explain()
    assert [line.strip() for line in text.splitlines()[2:6]] == [
        "2. one_of(<lambda>, <lambda>)  [random]",
        "branch 0: unchanged",
        "branch 1: random_apply(flip, p=0.1)",
        "branch 0: random_flip('image', p=1)",
    ]


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (lambda f: f.shuffle(), r"\(shuffle\) changes the rows"),
        (lambda f: f.mosaic("image", 8), r"\(mosaic\) changes the rows"),
        (lambda f: f.batch(2), r"\(batch\) changes the rows"),
        (lambda f: f.cache("image"), "calls cache"),
        (lambda f: f.options(workers=1), "calls options"),
        (lambda f: f.resize("image", 8, into="small"), "same columns.*the branch has .*'small'"),
        (lambda f: f.normalize("image"), "'is_normalized' of column 'image'"),
        (lambda f: None, "must return a frame, not NoneType"),
        (lambda f: flip(build_image_frame()), "used another frame"),
        ("random_flip", "must be a function"),
    ],
)
def test_invalid_branches_are_rejected(branch, message):
    with pytest.raises(InputError, match=message):
        build_image_frame().random_apply(branch)


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")], 2, {1: [1, 1]}])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(InputError, match="weights"):
        build_image_frame().one_of(flip, flip, weights=weights)
