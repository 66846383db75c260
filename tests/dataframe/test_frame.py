import gc
import json
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import ColumnError, DataFrame, RowError, to_source
from feedframe.ops import InputError


def create_images(count, *shape):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def assert_workers_exit(initial_threads):
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("feedframe") and thread not in initial_threads:
            thread.join(10)
            assert not thread.is_alive()


def test_only_required_columns_are_computed_once_per_row():
    calls = []
    frame = (
        DataFrame({"x": range(50)})
        .map(lambda x: calls.append(x) or x + 1, "x", into="shared")
        .map(lambda shared: shared * 2, "shared", into="a")
        .map(lambda shared: shared * 3, "shared", into="b")
        .map(lambda x: 1 / 0, "x", into="unused")
        .batch(20)
        .select("a", "b")
    )
    assert not calls
    batches = list(frame)
    assert sorted(calls) == list(range(50))
    assert torch.cat([batch["b"] for batch in batches]).tolist() == [3 * x for x in range(1, 51)]


def test_unknown_column_raises_immediately_and_suggests_closest_name():
    with pytest.raises(ColumnError, match=r"no column 'lable'.*'path', 'label'.*Did you mean 'label'"):
        DataFrame({"path": ["a"], "label": [1]}).select("lable")


def test_row_error_names_function_and_row():
    def compute_reciprocal(x):
        return 1 / int(x - 7)

    with pytest.raises(RowError, match=r"map\(compute_reciprocal\) failed on row 7: ZeroDivisionError"):
        list(DataFrame({"x": range(40)}).map(compute_reciprocal, "x").batch(4))


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("shape", [(5, 7, 3), (33, 18, 1), (17, 40, 4)])
@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float16, torch.bfloat16])
def test_batch_converts_layout_and_dtype(as_list, shape, dtype):
    stack = create_images(3, *shape)
    frame = DataFrame({"image": list(stack) if as_list else stack})
    expected = torch.from_numpy(stack) if dtype is None else (torch.from_numpy(stack) / 255).to(dtype)
    nchw, nhwc = (frame.batch(3, layout, dtype=dtype)[0]["image"] for layout in ("NCHW", "NHWC"))
    assert nchw.is_contiguous()
    torch.testing.assert_close(nchw, expected.permute(0, 3, 1, 2), atol=0, rtol=0)
    torch.testing.assert_close(nhwc, expected, atol=0, rtol=0)


def test_strings_and_ragged_columns_batch_into_lists():
    frame = DataFrame({"name": ["a", "b"], "tokens": [[1, 2, 3], [4]]})
    batch = frame.batch(2, ragged=["tokens"])[0]
    assert batch["name"] == ["a", "b"]
    assert [tokens.tolist() for tokens in batch["tokens"]] == [[1, 2, 3], [4]]
    with pytest.raises(InputError, match=r"'tokens': it is \(3,\) in row 0 but \(1,\) in row 1"):
        frame.batch(2)[0]


def test_image_size_mismatch_error_names_the_rows():
    frame = DataFrame({"image": [*create_images(2, 4, 4, 3), *create_images(1, 4, 5, 3)]})
    with pytest.raises(InputError, match=r"\(4, 4, 3\) in row 0 but \(4, 5, 3\) in row 2"):
        frame.batch(3)[0]
    assert frame.batch(3, ragged="image")[0]["image"][2].shape == (3, 4, 5)


@pytest.mark.parametrize(("last", "expected"), [("keep", [6, 7]), ("drop", [3, 4, 5]), ("wrap", [6, 7, 6])])
def test_last_option_controls_the_partial_batch(last, expected):
    batch = list(DataFrame({"x": range(8)}).batch(3, last=last))[-1]
    assert batch["x"].tolist() == expected
    assert last != "wrap" or batch["valid"].tolist() == [True, True, False]


def test_retained_batch_views_are_not_overwritten():
    stack = create_images(64, 128, 128, 3)
    frame = DataFrame({"image": stack}).batch(4)
    views = [batch["image"][1:, 0].numpy() for index, batch in enumerate(frame) if index % 3 == 0]
    for index, view in enumerate(views):
        np.testing.assert_array_equal(view, stack[12 * index + 1 : 12 * index + 4, :, :, 0])


@pytest.mark.parametrize("workers", [0, 1, 5])
def test_row_order_is_independent_of_row_duration(workers):
    frame = DataFrame({"x": range(100)}).map(lambda x: time.sleep(0.002 * (x % 17 == 0)) or x, "x")
    assert [row["x"] for row in frame.options(workers=workers)] == list(range(100))


def test_prefetch_is_bounded_and_threads_end_after_a_break():
    initial_threads = set(threading.enumerate())
    calls = []
    frame = DataFrame({"x": range(1000)}).map(lambda x: calls.append(x) or x, "x").batch(2)
    for _ in frame.options(workers=7, prefetch=2):
        time.sleep(0.05)
        break
    assert_workers_exit(initial_threads)
    assert max(calls) < 2 * 3
    assert len(list(frame)) == 500


def test_a_function_may_iterate_another_frame():
    inner = DataFrame({"x": range(40)}).map(lambda x: x, "x")
    outer = DataFrame({"y": range(40)}).map(lambda y: y + sum(row["x"] for row in inner), "y")
    assert outer.column("y") == [y + 780 for y in range(40)]


def test_an_empty_frame_yields_nothing():
    assert list(DataFrame({"path": []}).read_image("path").batch(4)) == []


def test_image_read_error_names_file_row_and_operation(tmp_path):
    Image.new("RGB", (90, 90)).save(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-30])
    with pytest.raises(InputError, match=r"b\.jpg \(read_image, row 1\): .*the file is cut short"):
        list(DataFrame.from_folder(tmp_path).read_image("path").batch(2))


def test_letterbox_transforms_coco_boxes_and_to_source_inverts_it(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    objects = [{"bbox": [20, 10, 40, 30]}, {"bbox": [0, 0, 9, 9], "iscrowd": 1}, {"bbox": [5, 5, 0, 9]}]
    dataset = {
        "images": [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}],
        "annotations": [
            {"id": index, "image_id": 7, "category_id": 90, **fields} for index, fields in enumerate(objects)
        ],
        "categories": [{"id": 90, "name": "cat"}],
    }
    (tmp_path / "a.json").write_text(json.dumps(dataset))
    frame = DataFrame.from_coco(tmp_path / "a.json", images=tmp_path)
    assert (frame.classes, frame.category_ids) == (["cat"], [90])

    batch = frame.read_image("path").letterbox("image", 100).select("image", "boxes", "labels").batch(1)[0]
    assert batch["boxes"][0].tolist() == [[10, 30, 30, 45]]
    assert batch["labels"][0].tolist() == [0]
    assert to_source(batch["boxes"], batch)[0].tolist() == [[20, 10, 60, 40]]
    assert to_source([np.array([[-5.0, 0, 50, 100]])], batch)[0].tolist() == [[0, 0, 100, 100]]


def test_stored_columns_allocate_no_python_object_per_row():
    initial_block_count = sys.getallocatedblocks()
    rows = range(20_000)
    frame = DataFrame({"path": [f"{index}.jpg" for index in rows], "tokens": [[index, index + 1] for index in rows]})
    gc.collect()
    assert sys.getallocatedblocks() - initial_block_count < 10_000
    assert (frame[-1]["path"], frame[-1]["tokens"].tolist()) == ("19999.jpg", [19_999, 20_000])


def test_steps_are_lazy_and_do_not_modify_their_frame():
    frame = DataFrame({"path": ["missing.jpg"] * 4})
    derived = frame.shuffle().read_image("path").letterbox("image", 8).split([0.5, 0.5])[0].batch(2)
    assert (frame.columns, len(frame)) == (["path"], 4)
    assert derived.select("path")[0] == {"path": ["missing.jpg"] * 2}
