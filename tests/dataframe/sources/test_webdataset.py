"""`from_webdataset` on local shards: fields, tar variants, indexes and errors."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import shlex
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import tar_index, tar_scanner
from feedframe.ops.errors import InputError
from tests.support.shard_files import (
    create_labeled_members,
    create_payload,
    encode_image,
    encode_tar,
    index_directory,  # noqa: F401
    write_tar,
)


def read_rows(*arguments, **options):
    return [dict(row) for row in DataFrame.from_webdataset(*arguments, **options)]


def encode_array(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def scanned_shards(monkeypatch):
    """The names of the shards whose headers have been scanned."""
    names = []

    def iterate_members(name, *arguments):
        names.append(os.path.basename(name))  # noqa: PTH119
        return tar_scanner.iterate_members(name, *arguments)

    monkeypatch.setattr(tar_index, "iterate_members", iterate_members)
    return names


def test_rows_match_the_webdataset_package(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=3, verbose=0) as writer:
        for row in range(8):
            sample = {"png": encode_image(row), "cls": row % 3, "txt": f"café {row}", "json": {"tags": [row, None]}}
            writer.write({"__key__": f"v1.0/{row:03}", "depth.npy": np.arange(6.0).reshape(2, 3) * row, **sample})
    pattern = str(tmp_path / "train-{000..002}.tar")
    expected = list(webdataset.WebDataset(pattern, shardshuffle=False).decode())
    frame = DataFrame.from_webdataset(pattern)
    assert sorted(frame.columns) == ["cls", "depth.npy", "json", "key", "png", "txt"]
    for row, sample in zip(pickle.loads(pickle.dumps(frame)), expected, strict=True):
        np.testing.assert_equal(
            dict(row), {"key": sample["__key__"]} | {name: sample[name] for name in frame.columns[1:]}
        )
    (batch,) = frame.shuffle().read_image("png").select("image", "cls", "key").batch(8)
    rows = batch["image"][:, 0, 0, 0].tolist()
    assert sorted(rows) == list(range(8)) != rows
    assert (batch["cls"].tolist(), batch["key"]) == ([row % 3 for row in rows], [f"v1.0/{row:03}" for row in rows])


def test_shards_are_a_path_list_glob_brace_pattern_or_directory(tmp_path, monkeypatch):
    paths = [write_tar(tmp_path / f"data/{index}.tar", create_labeled_members([index])) for index in range(3)]
    write_tar(tmp_path / "data/3.tar", {})
    (tmp_path / "data/README.md").write_text("Three shards.")
    monkeypatch.chdir(tmp_path)
    cases = [(paths[1], [1]), (paths[::-1], [2, 1, 0]), ("data/[02].tar", [0, 2]), ("data/{1..3}.tar", [1, 2])]
    frames = [(DataFrame.from_webdataset(shards), rows) for shards, rows in [*cases, ("data", [0, 1, 2])]]
    monkeypatch.chdir("/")
    for frame, rows in frames:
        assert frame.column("bin") == [create_payload(row, 100) for row in rows]
    with pytest.raises(InputError, match=r"4\.tar: No such file"):
        DataFrame.from_webdataset(tmp_path / "data/{2..4}.tar")


def test_directory_with_several_splits_is_rejected(tmp_path):
    for split in ("train", "val"):
        write_tar(tmp_path / f"{split}-000.tar", create_labeled_members([0]))
    with pytest.raises(InputError, match=r"several splits.*train\*\.tar' or .*val\*\.tar"):
        DataFrame.from_webdataset(tmp_path)


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_non_ascii_names(tmp_path, tar_format):
    keys = ["a", "d" * 120 + "/" + "k" * 60, "고양이/사진 1", "x" * 96]
    path = write_tar(tmp_path / "a.tar", {f"{key}.TXT": key.encode() for key in keys}, tar_format)
    assert read_rows(path) == [{"key": key, "txt": key} for key in keys]


def test_gnu_tar_output_with_directories_and_hidden_files(tmp_path):
    names = ["cat/1.cls", "cat/1.txt", "cat/._1.txt", "cat/.DS_Store", "cat/Thumbs.db", "LICENSE", "__meta__/a.json"]
    for name in names:
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(b"\xef\xbb\xbf7\r\n")
    command = ["tar", "--sort=name", "-cf", "../a.tar", "LICENSE", "__meta__", "cat"]
    subprocess.run(command, cwd=tmp_path / "source", check=True)
    assert read_rows(tmp_path / "a.tar") == [{"key": "cat/1", "cls": 7, "txt": "7\r\n"}]


def test_concatenated_archives_are_read_completely(tmp_path):
    (tmp_path / "a.tar").write_bytes(encode_tar({"a.cls": b"1"}) + encode_tar({"b.cls": b"2"}))
    assert read_rows(tmp_path / "a.tar") == [{"key": "a", "cls": 1}, {"key": "b", "cls": 2}]


def test_fields_too_large_for_the_index_are_read_from_the_shard(tmp_path):
    texts = ["a" * 50_000, "b" * 50_000, "c"]
    write_tar(tmp_path / "0.tar", {"0.txt": texts[0].encode(), "1.txt": texts[1].encode()})
    write_tar(tmp_path / "1.tar", {"2.txt": texts[2].encode()})
    assert DataFrame.from_webdataset(tmp_path).column("txt") == texts
    assert sum(path.stat().st_size for path in tmp_path.glob(".cache/indexes/*")) < 10_000


def test_missing_field_is_an_error_unless_it_is_optional_or_has_an_alternative(tmp_path, caplog):
    members = {"a.jpg": b"A", "a.json": b"null", "b.png": b"B", "b.json": b"1", "c.jpg": b"C"}
    path = write_tar(tmp_path / "a.tar", members)
    frame = DataFrame.from_webdataset(path)
    assert "1 of 3 samples have no field 'jpg'" in caplog.text
    with pytest.raises(InputError, match=r"a\.tar: the sample 'b' has no field 'jpg'; pass missing=\"none\""):
        frame.column("jpg")
    assert frame.select("json")[0]["json"] is None
    with pytest.raises(InputError, match="'c' has no field 'json'"):
        frame.column("json")
    assert DataFrame.from_webdataset(path, missing="none").column("jpg") == [b"A", None, b"C"]
    assert read_rows(path, {"image": "jpg;png;webp"}) == [{"image": content} for content in (b"A", b"B", b"C")]
    with pytest.raises(InputError, match=r"a\.tar: no sample has the field 'jpeg'.*'jpg', 'json', 'png'"):
        DataFrame.from_webdataset(path, "jpeg")


@pytest.mark.parametrize(
    ("field", "valid", "invalid"),
    [
        ("cls", b"1", b"cat"),
        ("cls", b"1", b"9" * 30),
        ("txt", b"a", b"\xff"),
        ("json", b"{}", b"{"),
        ("npy", encode_array([1]), encode_array(np.array([{}]))),
        ("npy", encode_array([1]), encode_array(np.zeros(1000))[:200]),
    ],
)
def test_invalid_field_fails_only_its_row(tmp_path, field, valid, invalid):
    frame = DataFrame.from_webdataset(write_tar(tmp_path / "a.tar", {f"a.{field}": valid, f"b.{field}": invalid}))
    with pytest.raises(InputError, match=rf"a\.tar: the sample 'b' has an invalid field '{field}'"):
        list(frame)
    assert [row["key"] for row in frame.options(on_error="skip")] == ["a", "a"]


@pytest.mark.parametrize(("name", "module"), [("a.tar.gz", gzip), ("a b.tgz", gzip), ("a.tar", gzip)])
def test_compressed_shard_is_rejected_with_a_working_command(tmp_path, name, module):
    (tmp_path / name).write_bytes(module.compress(encode_tar({"a.cls": b"1"})))
    with pytest.raises(InputError, match="compressed with gzip") as error:
        DataFrame.from_webdataset(tmp_path / name)
    command = str(error.value).partition("Decompress it with: ")[2]
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert read_rows(tmp_path / shlex.split(command)[-1]) == [{"key": "a", "cls": 1}]


SHARD = encode_tar(create_labeled_members(range(3), size=1000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHARD[:1000], "truncated: it ends inside the member '000000.bin'"),
        (SHARD[:2560], "truncated: it ends at byte 2,560 without an end marker"),
        (SHARD[:2600], "truncated"),
        (b"", "truncated"),
        (SHARD[:2560] + bytes(5 << 20), "incomplete"),
        (SHARD[:2560] + b"X" + SHARD[2561:], "header at byte 2,560 is invalid: its checksum"),
        (b"<html>" * 100, "not a tar file"),
        (bz2.compress(SHARD), "bzip2 -dc a.tar"),
        (lzma.compress(SHARD), "xz -dc a.tar"),
        (encode_tar({"README": b""}), "there are no samples"),
        (encode_tar([("a.jpg", b""), ("a.JPG", b"")]), "'a.JPG' occurs twice"),
        (encode_tar(dict.fromkeys(["a.jpg", "b.jpg", "a.cls", "b.cls"], b"1")), "'a' are not adjacent.*--sort=name"),
        (encode_tar({f"image.{index}.jpg": b"" for index in range(300)}), "limit of 256 fields"),
        (encode_tar({"x" * 5000 + ".jpg": b""}), "limit of 4,096 bytes"),
        (encode_tar({"\udcff.jpg": b""}, tarfile.GNU_FORMAT), "not UTF-8"),
        (encode_tar({"__feedframe__": b'{"version": 2}', "a.jpg": b""}), "version 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_shard_is_rejected(tmp_path, content, message):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.tar: .*{message}"):
        DataFrame.from_webdataset(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"type": tarfile.LNKTYPE}, "is a link"),
        ({"size": 9 << 30}, "9,663,676,416 bytes exceeds the limit of 1,024 MiB"),
    ],
)
@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_link_and_oversized_member_are_rejected(tmp_path, attributes, message, tar_format):
    member = tarfile.TarInfo("a.jpg")
    for name, value in attributes.items():
        setattr(member, name, value)
    (tmp_path / "a.tar").write_bytes(member.tobuf(tar_format) + bytes(1024))
    with pytest.raises(InputError, match=message):
        DataFrame.from_webdataset(tmp_path / "a.tar")


def test_member_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_scanner, "MAX_MEMBER_COUNT", 5)
    with pytest.raises(InputError, match="limit of 5 members"):
        DataFrame.from_webdataset(write_tar(tmp_path / "a.tar", create_labeled_members(range(3))))


@given(st.integers(0, 3000), st.binary(min_size=1, max_size=8))
def test_corrupted_archive_lists_the_same_members_as_tarfile_or_is_rejected(offset, replacement):
    content = encode_tar({"é.jpg": b"x" * 600, "b.jpg": b"y"})
    content = content[:offset] + replacement + content[offset + len(replacement) :]
    try:
        members = list(
            tar_scanner.iterate_members("a", len(content), lambda start, size: content[start : start + size])
        )
    except InputError:
        return
    assert [member[1:] for member in members] == [(1536, 600), (3072, 1)]


def test_shard_is_indexed_once_and_again_after_it_changes(tmp_path, scanned_shards):
    paths = [write_tar(tmp_path / f"{index}.tar", create_labeled_members([index])) for index in range(2)]
    frame = DataFrame.from_webdataset(paths)
    assert DataFrame.from_webdataset(paths).column("cls").tolist() == [0, 1]
    assert sorted(scanned_shards) == ["0.tar", "1.tar"]
    write_tar(paths[1], create_labeled_members([5]))
    with pytest.raises(OSError, match=r"1\.tar: the object was changed"):
        list(frame.options(on_error="skip"))
    assert DataFrame.from_webdataset(paths).column("cls").tolist() == [0, 5]
    assert scanned_shards[2:] == ["1.tar"]


@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda content: content[:-20] + b"\x01" * 20])
def test_corrupt_cached_index_is_rebuilt(tmp_path, corrupt):
    expected = read_rows(path := write_tar(tmp_path / "a.tar", create_labeled_members(range(3))))
    (index_path,) = tmp_path.glob(".cache/indexes/*.ffindex")
    index_path.write_bytes(corrupt(index_path.read_bytes()))
    assert read_rows(path) == expected


def test_unwritable_cache_directory_keeps_the_index_in_memory(tmp_path, caplog):
    (tmp_path / ".cache").write_text("")
    frame = DataFrame.from_webdataset(write_tar(tmp_path / "a.tar", {"a.cls": b"1"}))
    assert dict(pickle.loads(pickle.dumps(frame))[0]) == {"key": "a", "cls": 1}
    assert "held in memory" in caplog.text


def test_index_beside_a_copied_shard_is_used_until_it_is_stale(tmp_path, scanned_shards):
    members = create_labeled_members(range(100), size=2000)
    expected = read_rows(write_tar(tmp_path / "original/a.tar", members), write_index=True)
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert read_rows(tmp_path / "copy/*") == expected
    assert scanned_shards == ["a.tar"]
    # The first change keeps the size, the start and the end of the shard.
    for changes in ({"000050.cls": b"77"}, {"000000.cls": b"7"}, {"more.bin": bytes(20_000), "more.cls": b"0"}):
        path = write_tar(tmp_path / "copy/a.tar", members := members | changes)
        with pytest.raises(InputError, match=r"a\.tar\.ffindex: stale or invalid index: the shard.*write_index=True"):
            DataFrame.from_webdataset(path)
        assert read_rows(path, write_index=True)[50]["cls"] == 77
