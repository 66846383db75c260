"""Writes a frame as WebDataset tar shards."""

import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, groupby
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from feedframe.dataframe.execution.context import RowError
from feedframe.dataframe.formats.shard_index import INDEX_SUFFIX
from feedframe.dataframe.formats.shard_metadata import INCOMPLETE_MARKER, TAR_METADATA_MEMBER
from feedframe.dataframe.formats.tar_fields import (
    COMPRESSED_ARRAY_EXTENSION,
    DECODERS,
    encode_array,
    get_extension,
)
from feedframe.dataframe.formats.tar_index import build_index_file
from feedframe.dataframe.output.original_rows import ImageSelection, OriginalRows, prepare_rows
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.values.row import Row
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, StrPath
from feedframe.ops.io.storage import Storage, StorageOptions
from feedframe.ops.io.urls import join_location, redact_url
from feedframe.ops.validation import require_integer

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_VALID_KEY = re.compile(r"(?!__)([^/.\0][^/\0]*/)*[^/.\0]+")
_EXTENSION_BY_FORMAT = {"JPEG": "jpg", "MPO": "jpg"}


def to_webdataset(
    self: FrameBase,
    directory: StrPath,
    *,
    shard_bytes: int = 256 * MIB,
    image: ImageSelection = None,
    storage_options: StorageOptions | None = None,
) -> list[str]:
    """Write the rows in order as WebDataset tar shards, with the original image files, annotations and class names.

    The image is the field `jpg`, or the extension of the first image's format, and an integer `label` is `cls`. Other
    columns keep their names in `from_webdataset`. If writing fails, the finished shards are deleted.

    Args:
        directory: A new or empty directory, or an `s3://`, `gs://` or `az://` URL without objects under it.
        shard_bytes: The maximum size of a shard. A larger row gets a shard of its own.
        image: The column of paths or encoded bytes whose files are stored, or False for none. The default is the
            column that is annotated or that `read_image` added, and otherwise `image`, `jpg` or `path`.
        storage_options: The endpoint, credentials and limits for a URL.

    Returns:
        The paths or URLs of the shards, from `shard-000000.tar` on.

    Raises:
        InputError: If `directory` is not empty, the frame is batched or empty, its images were transformed, or a
            value cannot be stored.
        StorageError: If an upload is denied, or fails after all retries.

    Example:
        >>> DataFrame.from_folder("pets", split="train").shuffle().to_webdataset("shards", shard_bytes=1 << 20)
    """
    shard_bytes = require_integer("shard_bytes", shard_bytes)
    storage, directory = Storage(storage_options), os.fspath(directory)
    original_rows = prepare_rows(self, image, "to_webdataset")
    marker = join_location(directory, INCOMPLETE_MARKER)
    if storage.list_objects(directory) or not storage.create_marker(marker):
        raise InputError(f"{redact_url(directory)}: the directory is not empty; delete it, or pass another directory")
    shards: list[str] = []
    try:
        _write_shards(original_rows, storage, directory, shard_bytes, shards)
    except BaseException:
        with suppress(OSError, InputError):  # The marker remains if a shard does.
            for location in (*shards, *(shard + INDEX_SUFFIX for shard in shards), marker):
                storage.delete_object(location)
        raise
    storage.delete_object(marker)
    return shards


def _write_shards(rows: OriginalRows, storage: Storage, directory: str, shard_bytes: int, shards: list[str]) -> None:
    """Append the location of each shard to `shards` before writing it."""
    with closing(rows.iterate_rows()) as row_iterator:
        first_row = next(row_iterator)
        fields = _select_fields(rows, first_row)
        header = _encode_member(TAR_METADATA_MEMBER, _encode_metadata(rows, fields))
        samples = _encode_samples(chain([first_row], row_iterator), fields)
        indexed_samples = _assign_shards(samples, shard_bytes - len(header) - len(_END_OF_ARCHIVE))
        for shard_index, shard_samples in groupby(indexed_samples, itemgetter(0)):
            shards.append(location := join_location(directory, f"shard-{shard_index:06}.tar"))
            with storage.write_atomically(location) as file:
                file.writelines(chain([header], map(itemgetter(1), shard_samples), [_END_OF_ARCHIVE]))
                file.flush()
                index = build_index_file(file.name)
            with storage.write_atomically(location + INDEX_SUFFIX) as file:
                file.write(index)


def _assign_shards(samples: Iterable[bytes], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    shard_index = size = 0
    for sample in samples:
        if size and size + len(sample) > max_bytes:
            shard_index, size = shard_index + 1, 0
        size += len(sample)
        yield shard_index, sample


class _Encoding(NamedTuple):
    extension: str
    value_type: Any
    encode: Callable[[Any], bytes]


def _convert_to_json(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} has no JSON form")
    return value.tolist()


_CLASS_ENCODING = _Encoding("cls", Integral, lambda label: b"%d" % label)
_ENCODINGS = (
    _Encoding("bin", bytes, bytes),
    _Encoding("txt", str, str.encode),
    _Encoding("npy", np.ndarray, encode_array),
    _Encoding("json", object, lambda value: json.dumps(value, default=_convert_to_json).encode()),
)

type _Fields = dict[str, tuple[str, _Encoding]]
"""The field name and the encoding of each column."""


def _select_fields(rows: OriginalRows, first_row: Row) -> _Fields:
    fields: _Fields = {}
    for name, value in first_row.items():
        if name == "key":
            continue
        encoding = next(encoding for encoding in _ENCODINGS if isinstance(value, encoding.value_type))
        field, extension = name.lower(), get_extension(name.lower())
        if name in rows.file_columns:
            image_format = str(Image.open(io.BytesIO(value)).format)
            extension = _EXTENSION_BY_FORMAT.get(image_format, image_format.lower())
            field = extension if name == rows.metadata.image else f"{field}.{extension}"
        elif name in rows.metadata.compressed_columns:
            field = f"{field}.{COMPRESSED_ARRAY_EXTENSION}"
        elif name in ("label", "cls") and isinstance(value, Integral):
            field, encoding = "cls", _CLASS_ENCODING
        elif extension in DECODERS if isinstance(value, bytes) else extension != encoding.extension:
            field = f"{field}.{encoding.extension}"
        if not re.fullmatch(r"[^/\0]+", field) or any(field == other_field for other_field, _ in fields.values()):
            raise InputError(f"to_webdataset: the field {field!r} is invalid or repeated; rename the column {name!r}")
        fields[name] = field, encoding
    if not fields:
        raise InputError("to_webdataset requires a column other than 'key'")
    return fields


def _encode_metadata(rows: OriginalRows, fields: _Fields) -> bytes:
    image = rows.metadata.image
    named_fields = {name: field for name, (field, _) in fields.items() if name != image and field not in (name, "cls")}
    metadata = msgspec.structs.replace(rows.metadata, fields=named_fields, image=image and fields[image][0])
    return msgspec.json.encode(metadata)


def _encode_samples(rows: Iterable[Row], fields: _Fields) -> Iterator[bytes]:
    previous_key = None
    for row_index, row in enumerate(rows):
        key = row.get("key", f"{row_index:09}")
        if not isinstance(key, str) or not _VALID_KEY.fullmatch(key) or key == previous_key:
            cause = f"the key {key!r:.60} must be a relative name without an extension, unlike the previous row's"
            raise RowError("to_webdataset", row_index, f"{cause}; rename or drop the column 'key'")
        previous_key = key
        members = []
        for name, (field, encoding) in fields.items():
            try:
                if not isinstance(row[name], encoding.value_type):
                    raise TypeError(f"a {type(row[name]).__name__} does not have the type of the first row")
                members.append(_encode_member(f"{key}.{field}", encoding.encode(row[name])))
            except (TypeError, ValueError) as error:
                raise RowError("to_webdataset", row_index, f"{error}; convert or drop the column {name!r}") from None
        yield b"".join(members)


def _encode_member(name: str, content: bytes) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    return b"".join([member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE)])
