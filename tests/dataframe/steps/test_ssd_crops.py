import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedframe.dataframe import DataFrame, to_source
from feedframe.ops.errors import InputError

IMAGE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
BOXES = np.array([[5, 5, 80, 70], [60, 30, 115, 88], [20, 60, 35, 80]], np.float32)
TORCH_IMAGE = torch.from_numpy(IMAGE).permute(2, 0, 1)
TORCH_BOXES = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=IMAGE.shape[:2])


def create_frame(row_count, boxes=BOXES):
    columns = {"image": IMAGE, "boxes": boxes, "labels": np.arange(len(boxes))}
    return DataFrame({name: [value] * row_count for name, value in columns.items()}, seed=1).with_boxes("image")


def get_window(row):
    """Return the (left, top, width, height) of the row's image in its source."""
    height, width = row["image"].shape[:2]
    left, top = to_source(np.zeros((1, 4)), row, clip=False)[0, :2].round().astype(int).tolist()
    return left, top, width, height


def sample_torchvision_parameters(transform, count):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return [transform.make_params([TORCH_IMAGE, TORCH_BOXES]) for _ in range(count)]


def test_zoom_out_matches_torchvision():
    paddings = []
    for index, row in enumerate(create_frame(400).random_zoom_out("image", fill=0, p=1)):
        left, top, width, height = get_window(row)
        paddings.append([-left, -top, width + left - 120, height + top - 90])
        if index < 10:
            np.testing.assert_array_equal(row["image"], v2.functional.pad(TORCH_IMAGE, paddings[-1]).permute(1, 2, 0))
            np.testing.assert_array_equal(row["boxes"], v2.functional.pad(TORCH_BOXES, paddings[-1]))
    expected = [parameters["padding"] for parameters in sample_torchvision_parameters(v2.RandomZoomOut(), 400)]
    assert stats.ks_2samp(paddings, expected).pvalue.min() > 1e-3


def test_iou_crop_windows_are_distributed_as_in_torchvision():
    actual = [(*get_window(row), len(row["labels"])) for row in create_frame(600).random_iou_crop("image")]
    expected = [
        (*(window[key] for key in ("left", "top", "width", "height")), int(window["is_within_crop_area"].sum()))
        if window
        else (0, 0, 120, 90, 3)
        for window in sample_torchvision_parameters(v2.RandomIoUCrop(), 250)
    ]
    assert stats.ks_2samp(actual, expected).pvalue.min() > 1e-3


def test_iou_crop_drops_the_objects_whose_center_is_outside():
    centers = (BOXES[:, :2] + BOXES[:, 2:]) / 2
    for row in create_frame(60).random_iou_crop("image", min_ious=[0.3]):
        left, top, width, height = get_window(row)
        is_inside = ((centers > (left, top)) & (centers < (left + width, top + height))).all(axis=1)
        np.testing.assert_array_equal(row["labels"], np.flatnonzero(is_inside))
        np.testing.assert_array_equal(row["image"], IMAGE[top : top + height, left : left + width])
        expected = v2.functional.crop(TORCH_BOXES, top, left, height, width)[is_inside]
        np.testing.assert_allclose(row["boxes"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("boxes", "options"),
    [(np.zeros((0, 4)), {}), (BOXES[2:], {"min_ious": [0.9]}), (BOXES, {"p": 0}), (BOXES, {"side_range": (0, 0)})],
    ids=["no boxes", "unreachable IoU", "p", "empty window"],
)
def test_iou_crop_leaves_image_unchanged(boxes, options):
    for row in create_frame(3, boxes).random_iou_crop("image", **options):
        np.testing.assert_array_equal(row["image"], IMAGE)
        assert len(row["boxes"]) == len(boxes)


def test_ssd_pipeline_does_not_depend_on_chunks_or_selected_columns():
    frame = create_frame(40).random_zoom_out("image").random_iou_crop("image").resize("image", (32, 32))
    batch = frame.batch(40, layout="NHWC")[0]
    for index in (0, 7, 39):
        np.testing.assert_array_equal(frame.select("image")[index]["image"], batch["image"][index])
        np.testing.assert_array_equal(frame.select("boxes")[index]["boxes"], batch["boxes"][index])
    assert all(len(boxes) for boxes in batch["boxes"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda frame: frame.drop("boxes").random_iou_crop("image"), "needs boxes"),
        (lambda frame: frame.random_iou_crop("image", min_ious=[]), "min_ious"),
        (lambda frame: frame.random_iou_crop("image", min_ious=[2]), "min_ious"),
        (lambda frame: frame.random_iou_crop("image", side_range=(0.5, 2)), "side_range"),
        (lambda frame: frame.random_zoom_out("image", side_range=(0.5, 2)), "side_range"),
    ],
)
def test_invalid_arguments_are_rejected(step, message):
    with pytest.raises(InputError, match=message):
        step(create_frame(1))
