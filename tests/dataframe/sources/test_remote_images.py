"""`from_folder`, `read_image` and `read_mask` on the loopback S3 server."""

import io
import json
import logging
import pickle
import time

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError, StorageError

ROW_COUNT = 12


def encode_png(value, mode="RGB"):
    Image.new("L", (6, 4), value).convert(mode).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def read_values(frame):
    return [int(np.asarray(row["image"]).flat[0]) for row in frame]


def list_fetched_paths(s3_server):
    return sorted(request.path for request in s3_server.requests if "list-type" not in request.path)


@pytest.fixture(scope="module")
def root(shared_s3_server):
    """Image `i` has the value `i`."""
    root = f"{shared_s3_server.create_bucket()}/pets"
    for index in range(ROW_COUNT):
        shared_s3_server.put_object(f"{root}/train/{'cat' if index < 5 else 'dog'}/{index:02}.png", encode_png(index))
    for key in ("val/dog/0.png", "train/cat/.hidden.png", "train/.trash/0.png", "train/cat/notes.txt", "train/emu/"):
        shared_s3_server.put_object(f"{root}/{key}", encode_png(99, "L"))
    return root


@pytest.fixture
def options(s3_server):
    return s3_server.storage_options | {"max_retries": 2}


@pytest.fixture
def frame(root, options):
    return DataFrame.from_folder(root, split="train", storage_options=options).read_image("path")


def test_from_folder_lists_splits_and_classes(root, options, frame):
    assert frame.classes == ["cat", "dog", "emu"]
    assert frame.column("label").tolist() == [0] * 5 + [1] * 7
    assert frame[0]["path"] == f"{root}/train/cat/00.png"
    assert read_values(frame) == list(range(ROW_COUNT))
    validation = DataFrame.from_folder(f"{root}/", split="val", storage_options=options).read_image("path")
    assert validation.column("label").tolist() == [1]
    assert read_values(frame.take(1).concat(validation)) == [0, 99]
    assert read_values(frame.drop("image").take(1).concat(validation.drop("image")).read_image("path")) == [0, 99]
    with pytest.raises(InputError, match="has the split directories train, val"):
        DataFrame.from_folder(root, storage_options=options)
    with pytest.raises(InputError, match="missing: there are no images"):
        DataFrame.from_folder(f"{root}/missing", storage_options=options)


def test_adjacent_repeats_share_one_fetch(frame, s3_server):
    batches = frame.repeat(3, adjacent=True).select("image").batch(6).options(workers=0)
    values = [value for batch in batches for value in batch["image"][:, 0, 0, 0].tolist()]
    assert values == np.arange(ROW_COUNT).repeat(3).tolist()
    assert len(list_fetched_paths(s3_server)) == ROW_COUNT


def test_from_folder_rejects_http(s3_server):
    with pytest.raises(InputError, match="cannot be listed"):
        DataFrame.from_folder(f"{s3_server.endpoint}/pets")


def test_pattern_allows_only_its_directory(root, options):
    def read_file(name):
        frame = DataFrame({"name": [name]}).read_image("name", pattern=f"{root}/val/{{}}.png", storage_options=options)
        return frame.read_mask("name", pattern=f"{root}/val/{{}}.png", storage_options=options)[0]

    assert read_file("dog/0")["mask"].tolist() == [[99] * 6] * 4
    with pytest.raises(InputError, match="allow_urls="):
        read_file("../train/cat/00")
    with pytest.raises(InputError, match="has a field; pass allow_urls="):
        DataFrame({"name": ["a"]}).read_image("name", pattern="s3://{}/0.png", storage_options=options)


@pytest.mark.parametrize("source", ["csv", "coco"])
def test_url_in_data_file_is_fetched_only_if_allowed(s3_server, root, tmp_path, source):
    directory = s3_server.get_http_url(f"{root}/train/cat")
    url = f"{directory}/03.png?signature=dummy"
    if source == "csv":
        (tmp_path / "data.csv").write_text(f"path,label\n{url},0\n")
        frame = DataFrame.from_csv(tmp_path / "data.csv")
    else:
        images = [{"id": 1, "file_name": url, "width": 6, "height": 4}]
        content = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
        (tmp_path / "data.json").write_text(json.dumps(content))
        frame = DataFrame.from_coco(tmp_path / "data.json")
    for prefixes in ([], [f"{directory}s"]):
        with pytest.raises(InputError, match=r"cat/03\.png \(read_image, row 0\).*allow_urls=") as error:
            frame.read_image("path", allow_urls=prefixes)[0]
        assert error.value.__context__ is None
    assert s3_server.requests == []
    assert read_values(frame.read_image("path", allow_urls=directory)) == [3]


def test_redirect_must_stay_within_allowed_prefixes(s3_server, root):
    directory = s3_server.get_http_url(root)
    s3_server.inject_fault("redirect", path="moved.png", to=f"{directory}/val/dog/0.png")
    frame = DataFrame({"url": [f"{directory}/train/moved.png"]})
    with pytest.raises(InputError, match=r"redirects to .*val/dog/0\.png, which is not under"):
        frame.read_image("url", allow_urls=f"{directory}/train")[0]
    assert len(s3_server.requests) == 1
    assert read_values(frame.read_image("url", allow_urls=directory)) == [99]


def test_skip_replaces_missing_and_corrupt_objects_but_no_failed_request(s3_server, bucket, options, frame, tmp_path):
    s3_server.put_object(f"{bucket}/corrupt.png", b"text")
    (tmp_path / "local.png").write_bytes(encode_png(7))
    urls = DataFrame({"url": [f"{bucket}/missing.png", f"{bucket}/corrupt.png", str(tmp_path / "local.png")]})
    urls = urls.read_image("url", allow_urls=bucket, storage_options=options).options(on_error="skip")
    assert read_values(urls) == [7, 7, 7]
    assert [skip.error.partition(".png")[0] for skip in urls.skipped] == [f"{bucket}/missing", f"{bucket}/corrupt"]

    frame = frame.options(on_error="skip")
    for fault in ("unavailable", "drop", "truncate"):
        s3_server.inject_fault(fault, 1)
    assert read_values(frame) == list(range(ROW_COUNT))
    for fault, cause in [("unavailable", "the request failed after 2 retries"), ("deny", "access denied")]:
        s3_server.reset()
        s3_server.inject_fault(fault, path="03.png")
        with pytest.raises(StorageError, match=rf"cat/03\.png: {cause}"):
            list(frame)
        assert not frame.skipped


@pytest.mark.parametrize("is_batched", [False, True])
def test_later_rows_are_fetched_ahead_and_only_once(s3_server, bucket, options, is_batched):
    for index in range(row_count := 96):
        s3_server.put_object(f"{bucket}/{index:02}.png", encode_png(index))
    frame = DataFrame.from_folder(bucket, storage_options=options).shuffle().read_image("path").options(workers=0)
    expected = [int(path[-6:-4]) for path in frame.column("path")]
    s3_server.reset()
    s3_server.latency_seconds = 0.03
    iterator = iter(frame.batch(32) if is_batched else frame)
    rows = [next(iterator) for _ in range(1 if is_batched else 32)]
    deadline = time.monotonic() + 20
    while len(s3_server.requests) < 64 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert 64 <= len(s3_server.requests) < row_count  # No worker thread runs, and the loop has read 32 rows.
    rows += iterator
    values = [np.asarray(row["image"]).reshape(-1, 6 * 4 * 3)[:, 0] for row in rows]
    assert np.concatenate(values).tolist() == expected
    assert len(s3_server.requests) == row_count
    assert s3_server.max_active_request_count > 4


def test_cache_fetches_only_changed_objects(s3_server, bucket, options, tmp_path):
    def open_frame(**changes):
        frame = DataFrame.from_folder(bucket, storage_options=options | changes)
        return frame.read_image("path").cache("image", tmp_path)

    for index in range(6):
        s3_server.put_object(f"{bucket}/{index}.png", encode_png(index))
    assert read_values(open_frame()) == [0, 1, 2, 3, 4, 5]
    s3_server.put_object(f"{bucket}/5.png", encode_png(50))
    s3_server.reset()
    frame = open_frame(secret_access_key="dummy-renewed")
    assert read_values(frame) == read_values(frame) == [0, 1, 2, 3, 4, 50]
    assert list_fetched_paths(s3_server) == [f"{bucket.removeprefix('s3:/')}/5.png"]


def test_cache_of_unlisted_urls_requires_a_version(s3_server, bucket, options, tmp_path):
    s3_server.put_object(url := f"{bucket}/a.png", encode_png(1))
    urls = DataFrame({"url": [url]}).read_image("url", allow_urls=bucket, storage_options=options)
    listed = DataFrame.from_folder(bucket, storage_options=options)
    for frame in (urls, listed.read_image("path", pattern="{}")):
        with pytest.raises(InputError, match=r"did not list\. Pass version="):
            frame.cache("image", tmp_path)
    assert read_values(urls.cache("image")) == read_values(urls.cache("image", tmp_path, version=1)) == [1]
    s3_server.put_object(url, encode_png(2))
    assert read_values(urls.cache("image", tmp_path, version=2)) == [2]


def test_cache_identifies_other_urls_by_their_text(s3_server, root, options, tmp_path):
    def open_frame(names, **changes):
        arguments = {"pattern": f"{root}/train/cat/{{}}.png", "storage_options": options | changes}
        return DataFrame({"name": names}).read_image("name", **arguments).cache("image", tmp_path, version=1)

    assert read_values(open_frame(["00", "01", "04"])) == [0, 1, 4]
    s3_server.reset()
    assert read_values(open_frame(["00", "02", "04"], secret_access_key="dummy-renewed")) == [0, 2, 4]
    assert [path[-6:] for path in list_fetched_paths(s3_server)] == ["02.png"]


def test_credentials_appear_in_no_output(s3_server, root, options, frame, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    directory = s3_server.get_http_url(root).replace("//", "//dummy:dummy@")
    pattern = f"{directory}/train/cat/{{}}.png?dummy"
    urls = DataFrame({"url": list(map(pattern.format, ["00", "01", "missing"])), "name": ["00", "01", "02"]})
    urls = urls.read_image("url", allow_urls=[directory], storage_options=options).options(on_error="skip")
    urls = urls.read_image("name", "other", pattern=pattern, storage_options={"headers": {"X-Key": "dummy"}})
    texts = []
    for source in (frame, urls):
        source = source.cache("image", tmp_path, version=1)
        list(source)
        outputs = source, source.explain(), source.head(), source.profile(), source.state_dict(), source.skipped
        texts += [*map(str, outputs), source._repr_html_()]
    texts += [caplog.text, *(f"{path.name} {path.read_bytes()}" for path in tmp_path.iterdir())]
    assert "replaced" in caplog.text
    assert [text for text in texts if "dummy" in text] == []


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_frame_works_after_pickling_and_in_forked_workers(frame):
    assert read_values(pickle.loads(pickle.dumps(frame))) == list(range(ROW_COUNT))
    loader = DataLoader(frame.to_dataset(), batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert read_values(loader) == list(range(ROW_COUNT))
