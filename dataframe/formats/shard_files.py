"""Finds the shards that paths, URLs, directories and patterns name."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from feedframe.dataframe.formats.dataset_splits import find_split_kind
from feedframe.dataframe.formats.shard_index import INDEX_SUFFIX
from feedframe.dataframe.formats.shard_metadata import INCOMPLETE_MARKER
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.object_requests import ObjectInfo, ObjectNotFoundError, StorageError
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.urls import is_http_url, is_url, redact_url

_PATTERN_START = re.compile(r"[*?[{]")
_TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|lz4))?|tgz)$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_]?\d+(-of-\d+)?(?=\.)")


class Listing(NamedTuple):
    """The files that one argument names."""

    name: str
    is_directory: bool
    files: list[tuple[Path, ObjectInfo]]
    """Each file with its path relative to the directory, or to the part of the pattern before the first wildcard."""


def list_locations(storage: Storage, locations: StrPath | Iterable[StrPath]) -> list[Listing]:
    """In a directory, names that start with `_` or `.` are skipped, such as Spark's `_temporary/`."""
    is_single = isinstance(locations, str | os.PathLike) or not isinstance(locations, Iterable)
    arguments = [locations] if is_single else list(locations)  # type: ignore[arg-type]
    if not arguments or not all(isinstance(location, str | os.PathLike) for location in arguments):
        raise InputError("the shards must be a path, a URL, a pattern, or a non-empty list of those")
    paths = list(map(os.fspath, arguments))  # type: ignore[arg-type]
    map_function = storage.thread_pool.map if any(map(is_url, paths)) else map
    return list(map_function(lambda location: _list_location(storage, location), paths))


def _list_location(storage: Storage, location: str) -> Listing:
    name, is_bucket = redact_url(location), is_url(location) and not is_http_url(location)
    if (location.endswith("/") or location.count("/") == 2) if is_bucket else Path(location).is_dir():
        return _list_directory(storage, location)
    try:
        objects = storage.expand_patterns(location)
    except ObjectNotFoundError:
        if is_bucket and not _PATTERN_START.search(location) and (listing := _list_directory(storage, location)).files:
            return listing
        raise
    if objects[0].location == location:
        return Listing(name, False, [(Path(Path(name).name), objects[0])])
    prefix = _PATTERN_START.split(name)[0]
    prefix_length = max(prefix.rfind("/"), prefix.rfind(os.sep)) + 1
    return Listing(name, False, [(Path(info.name[prefix_length:]), info) for info in objects])


def _list_directory(storage: Storage, directory: str) -> Listing:
    name = redact_url(directory).rstrip("/")
    files = [(Path(info.name[len(name) :].lstrip("/\\")), info) for info in storage.list_objects(directory)]
    if any(path.parts[0] == "_delta_log" for path, _ in files) or Path(directory, "_delta_log").is_dir():
        raise InputError(f"{name} is a Delta table, whose files include deleted rows; load it and use from_arrow")
    visible_files = [(path, info) for path, info in files if not any(part[0] in "_." for part in path.parts)]
    return Listing(name, True, sorted(visible_files, key=lambda file: file[0]))


def find_tar_files(storage: Storage, locations: StrPath | Iterable[StrPath]) -> list[ObjectInfo]:
    objects = []
    for name, is_directory, files in list_locations(storage, locations):
        if is_directory:
            if not (files := [(path, info) for path, info in files if _TAR_NAME.search(path.name)]):
                raise InputError(f"{name}: there are no .tar files in this directory")
            patterns = {find_split_kind(str(path)): _SHARD_NUMBER.sub("*", path.as_posix()) for path, _ in files}
            if len(patterns) > 1:
                examples = " or ".join(repr(f"{name}/{pattern}") for pattern in patterns.values())
                raise InputError(f"{name} has several splits; pass a pattern for one of them, such as {examples}")
        # A pattern such as `shards/*` also matches the indexes.
        objects += [info for path, info in files if path.suffix != INDEX_SUFFIX or len(files) == 1]
    return objects


def require_complete_directories(storage: Storage, shards: Iterable[ObjectInfo]) -> None:
    """Raise `InputError` if `to_webdataset` is writing the directory of one of `shards`, or was killed while it did."""
    for directory in {os.path.dirname(info.location) for info in shards if not is_http_url(info.location)}:  # noqa: PTH120
        with suppress(StorageError):  # Without the permission to list, a missing object is "denied".
            if storage.exists(marker := os.path.join(directory, INCOMPLETE_MARKER)):  # noqa: PTH118
                raise InputError(
                    f"{redact_url(marker)} exists, so to_webdataset has not finished writing this directory. "
                    "To read the shards that it has written, delete that file"
                )
