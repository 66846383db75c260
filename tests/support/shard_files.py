"""Writes tar shards and Parquet files for tests, and counts the blocks that a frame fetches."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def index_directory(tmp_path, monkeypatch):
    """Keeps indexes out of the user's cache directory. Compiled kernels stay where they are."""
    for module in ("shard_index", "parquet"):
        monkeypatch.setattr(f"feedframe.dataframe.formats.{module}.get_cache_directory", lambda: tmp_path / ".cache")
    return tmp_path / ".cache" / "indexes"


def encode_image(value, size=(12, 8), file_format="png"):
    Image.new("RGB", size, (value,) * 3).save(buffer := io.BytesIO(), file_format)
    return buffer.getvalue()


def encode_noise(seed, side=128):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "jpeg")
    return buffer.getvalue()


def encode_tar(members, tar_format=tarfile.PAX_FORMAT):
    """`members` is a dict or a list of (name, content) pairs."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_tar(members, tar_format))
    return path


def create_payload(row, size):
    return np.random.default_rng(row).bytes(size)


def create_labeled_members(rows, size=100):
    """The label of a sample is its row, and its `bin` field is `create_payload(row, size)`."""
    return {
        f"{row:06}.{field}": content
        for row in rows
        for field, content in (("bin", create_payload(row, size)), ("cls", b"%d" % row))
    }
