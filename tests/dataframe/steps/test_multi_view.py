import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError
from tests.support.frame_fixtures import build_detection_frame
from tests.support.resume_assertions import assert_resumes_from_every_step, assert_rows_equal

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 20, 30, 3), np.uint8)


def crop(frame):
    return frame.random_resized_crop("image", 8).color_jitter("image", 0.4).random_blur("image")


def center(frame):
    return frame.center_crop("image", 12)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{index}.jpg" for index in range(len(IMAGES))]
    for path, pixels in zip(paths, IMAGES, strict=True):
        Image.fromarray(pixels).save(path)
    return DataFrame({"path": list(map(str, paths))}).read_image("path").select("image")


def test_a_batch_has_one_tensor_per_branch():
    frame = DataFrame({"image": IMAGES}).multi_view("image", center, lambda f: f.normalize("image", 0.5, 0.25))
    (batch,) = frame.batch(10)
    tensors = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    torch.testing.assert_close(batch["image"], [functional.center_crop(tensors, 12), (tensors / 255 - 0.5) / 0.25])
    with pytest.raises(InputError, match="is normalized"):
        frame.batch(2, dtype=torch.uint8)


def test_rows_batches_and_groups_have_the_same_views(files):
    frame = files.multi_view("image", crop, center, into="views").select("views").epoch(0)
    rows = [row["views"] for row in frame]
    expected = [torch.from_numpy(np.stack(view)) for view in zip(*rows, strict=True)]
    batches = [batch["views"] for batch in frame.batch(3, "NHWC").copy_to_gpu("cpu")]
    torch.testing.assert_close(list(map(torch.cat, zip(*batches, strict=True))), expected)
    groups = frame.combine(5, 2, "NHWC")[0]["views"]
    torch.testing.assert_close(groups, ([view[:5] for view in expected], [view[5:] for view in expected]))
    np.testing.assert_equal(frame.concat(frame)[0]["views"][1], rows[0][1])
    assert frame.map(len, "views")[0]["views"] == 2


def test_views_pass_through_map_and_random_branches(files):
    def add_views(frame):
        return frame.multi_view("image", center, lambda f: f.resize("image", (4, 6)))

    expected = add_views(files).batch(10)[0]["image"]
    torch.testing.assert_close(files.one_of(add_views, add_views).batch(10)[0]["image"], expected)
    reversed_views = add_views(files).map(lambda views: views[::-1], "image")
    torch.testing.assert_close(reversed_views.batch(10)[0]["image"], expected[::-1])


def test_a_repeated_branch_has_its_own_random_values(files):
    first, second = files.multi_view("image", crop, crop).batch(10)[0]["image"]
    assert torch.equal(first, crop(files).batch(10)[0]["image"])
    assert (first != second).flatten(1).any(dim=1).all()


def test_each_file_is_decoded_once(files, decoded_jpegs):
    list(
        files.multi_view("image", *[crop] * 4, center, lambda f: f.random_apply(center).resize("image", (9, 9))).batch(
            4
        )
    )
    assert len(decoded_jpegs) == len(IMAGES)


def test_cache_and_processes_change_no_value(files):
    def read_batches(frame, **options):
        return list(frame.multi_view("image", crop, center).batch(4).options(**options).epoch(0))

    assert_rows_equal(read_batches(files.cache("image")), read_batches(files))
    assert_rows_equal(read_batches(files, processes=1), read_batches(files))


def test_a_corrupt_file_is_replaced_in_every_view(files, tmp_path):
    path = tmp_path / "3.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    frame = files.multi_view("image", center, center).options(on_error="skip").batch(10)
    (batch,) = frame
    assert torch.equal(*batch["image"])
    assert [skip.row for skip in frame.skipped] == [3]


def test_resuming_is_exact():
    assert_resumes_from_every_step(
        lambda: DataFrame({"image": IMAGES}).shuffle().multi_view("image", crop, crop).batch(4)
    )


def test_annotations_remain_with_the_original_image(tmp_path):
    frame = build_detection_frame(tmp_path).read_image("path")
    with pytest.raises(InputError, match="would replace 'image'"):
        frame.multi_view("image", center)
    views = frame.multi_view("image", center, into="views")
    assert views[0]["boxes"].tolist() == [[4, 2, 12, 10], [20, 0, 40, 20]]
    with pytest.raises(InputError, match="do not fit 'views'"):
        views.select("views", "boxes")


@pytest.mark.parametrize(
    ("add_steps", "message"),
    [
        (lambda f: f.multi_view("image"), "at least one branch"),
        (lambda f: f.multi_view("image", [center]), "must be a function"),
        (lambda f: f.multi_view("image", center, lambda f: f.take(2)), "branch 1 of multi_view .* changes the rows"),
        (lambda f: f.multi_view("image", lambda f: f.resize("image", 8, into="a")), r"writes to \['a'\]"),
        (lambda f: f.multi_view("image", center).normalize("image"), "inside its branches"),
    ],
)
def test_invalid_calls_are_rejected(add_steps, message):
    with pytest.raises(InputError, match=message):
        add_steps(DataFrame({"image": IMAGES}))
