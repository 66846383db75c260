import numpy as np
import pytest
import torch
from torchvision.ops import masks_to_boxes

from feedframe.dataframe import DataFrame
from feedframe.ops.errors import InputError
from tests.support.resume_assertions import assert_resumes_from_every_step, assert_rows_equal

SIZE = (40, 48)


def create_row(index, boxes):
    """A row of rectangular objects, whose pixels, label map and labels identify it."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    masks = np.zeros((len(boxes), *SIZE), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = True
    centers = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, np.full(len(boxes), 2)])
    return {
        "image": np.random.default_rng(index).integers(0, 256, (*SIZE, 3), np.uint8),
        "boxes": boxes,
        "labels": 100 * index + np.arange(len(boxes)),
        "masks": masks,
        "keypoints": centers[:, None],
        "map": np.full(SIZE, index, np.uint8),
    }


def create_frame(rows):
    frame = DataFrame({name: [row[name] for row in rows] for name in rows[0]})
    return (
        frame.with_boxes("image")
        .with_masks("image")
        .with_keypoints("image")
        .with_masks("image", "map", per_object=False)
    )


def create_random_rows(count):
    rng = np.random.default_rng(0)
    corners = [rng.integers(0, 26, (rng.integers(5), 2)) for _ in range(count)]
    return [
        create_row(i, np.hstack([start, start + rng.integers(2, 15, start.shape)])) for i, start in enumerate(corners)
    ]


def test_covered_objects_shrink_or_are_dropped():
    rows = [create_row(0, [[0, 0, 20, 10], [12, 12, 16, 16], [30, 30, 40, 40]]), create_row(1, [[8, 0, 28, 20]])]
    row = create_frame(rows).copy_paste("image", fraction=1)[0]
    np.testing.assert_array_equal(row["labels"], [0, 2, 100])
    np.testing.assert_array_equal(row["boxes"], [[0, 0, 8, 10], [30, 30, 40, 40], [8, 0, 28, 20]])
    np.testing.assert_array_equal(row["keypoints"][:, 0], [[10, 5, 1], [35, 35, 2], [18, 10, 2]])
    np.testing.assert_array_equal(row["map"], rows[1]["masks"][0])
    np.testing.assert_array_equal(rows[0]["masks"][0].sum(), 200)


def test_pixels_masks_and_boxes_agree():
    rows = create_random_rows(48)
    pasted_count = candidate_count = 0
    for index, row in enumerate(create_frame(rows).copy_paste("image", fraction=0.3)):
        is_pasted = row["labels"] // 100 != index
        originals = np.array([rows[label // 100]["masks"][label % 100] for label in row["labels"]]).reshape(-1, *SIZE)
        stencil = originals[is_pasted].any(axis=0)
        partner = rows[row["labels"][-1] // 100] if is_pasted.any() else rows[index]
        np.testing.assert_array_equal(
            row["image"], np.where(stencil[..., None], partner["image"], rows[index]["image"])
        )
        np.testing.assert_array_equal(row["masks"], originals.astype(bool) & (is_pasted[:, None, None] | ~stencil))
        inclusive_boxes = masks_to_boxes(torch.from_numpy(row["masks"])).numpy()
        np.testing.assert_array_equal(row["boxes"] - (0, 0, 1, 1), inclusive_boxes)
        pasted_count, candidate_count = pasted_count + is_pasted.sum(), candidate_count + len(rows[index]["boxes"])
    assert pasted_count / candidate_count == pytest.approx(0.3, abs=0.12)


def test_max_overlap_matches_ultralytics(ultralytics):
    from ultralytics.data.augment import CopyPaste
    from ultralytics.utils.instance import Instances

    def to_labels(row):
        boxes = row["boxes"]
        # OpenCV fills a polygon including its outline.
        segments = (boxes - (0, 0, 1, 1))[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        instances = Instances(boxes.copy(), segments, bbox_format="xyxy", normalized=False)
        return {"img": row["image"], "cls": row["labels"], "instances": instances}

    rows = [row for row in create_random_rows(16) if len(row["boxes"])]
    for pair in zip(rows[::2], rows[1::2], strict=False):
        frame = create_frame(pair).with_masks("image", refit_boxes=False)
        actual = frame.copy_paste("image", fraction=1, max_overlap=0.2999)[0]
        transform, labels = CopyPaste(p=1, mode="flip"), to_labels(pair[0])
        transform.mode, transform.get_indexes = "mixup", lambda: 0
        transform.dataset = type("Dataset", (), {"get_image_and_label": lambda _, index, row=pair[1]: to_labels(row)})()
        expected = transform(labels)
        np.testing.assert_array_equal(actual["image"], expected["img"])
        order = np.argsort(expected["cls"])
        np.testing.assert_array_equal(actual["labels"], expected["cls"][order])
        np.testing.assert_array_equal(actual["boxes"], expected["instances"].bboxes[order])


def test_schedule_and_single_rows_match_iteration():
    rows = create_random_rows(20)
    frame = create_frame(rows).copy_paste("image", p={0: 1.0, 1: 0.0})
    for name in rows[0]:
        np.testing.assert_array_equal(frame.epoch(0).select(name)[13][name], list(frame.epoch(0))[13][name])
        for actual, expected in zip(frame.epoch(1), rows, strict=True):
            np.testing.assert_array_equal(actual[name], expected[name])


def test_dataset_masks_keep_their_stride_and_follow_later_steps(data):
    coco = DataFrame.from_coco(data / "coco/instances_val2017.json", images=data / "coco/val2017", masks=True)
    source = coco.take(6).read_image("path").mosaic("image", 48)
    frames = [source.with_masks("image", stride=stride).copy_paste("image").random_flip("image") for stride in (1, 3)]
    for full, strided in zip(*frames, strict=True):
        np.testing.assert_array_equal(strided["masks"], full["masks"][:, 1::3, 1::3])
        np.testing.assert_array_equal(strided["boxes"], full["boxes"])
        assert len(full["masks"]) == len(full["labels"]) > 0


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda frame: frame.drop("masks").copy_paste("image"), "needs one column of masks"),
        (lambda frame: frame.drop("boxes").copy_paste("image"), "call with_boxes first"),
        (lambda frame: frame.copy_paste("image", fraction=2), "fraction"),
        (lambda frame: frame.random_zoom_out("image", p=1).copy_paste("image")[0], "needs images of one size"),
    ],
)
def test_invalid_input_is_rejected(step, message):
    with pytest.raises(InputError, match=message):
        step(create_frame(create_random_rows(4)))


def create_augmented_frame():
    frame = create_frame(create_random_rows(6)).shuffle().random_zoom_out("image").random_iou_crop("image")
    return frame.resize("image", (24, 24)).copy_paste("image").random_perspective("image").random_rotate90("image")


def test_detection_steps_resume_from_every_step():
    assert_resumes_from_every_step(create_augmented_frame)


def test_detection_steps_give_the_same_rows_in_a_worker_process():
    assert_rows_equal(list(create_augmented_frame().options(processes=1)), list(create_augmented_frame()))
