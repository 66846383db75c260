"""Finds the data files of a Parquet dataset, with their Hive partitions and splits."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from feedframe.dataframe.formats.csv_types import parse_integers
from feedframe.dataframe.formats.dataset_splits import DEFAULT_SPLIT, find_split_kind, find_split_name, select_split
from feedframe.dataframe.formats.shard_files import Listing, list_locations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.object_requests import ObjectInfo
from feedframe.ops.io.storage import Storage

_SUFFIXES = (".parquet", ".parq", ".pq")
_HUGGING_FACE_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SHARD_INDEX = re.compile(r"(?<=.)[-_]\d+$")


class _DataFile(NamedTuple):
    info: ObjectInfo
    split: str
    partition: dict[str, str | None]


def find_parquet_files(
    storage: Storage, paths: StrPath | Iterable[StrPath], split: str | None
) -> tuple[list[ObjectInfo], dict[str, pa.ChunkedArray]]:
    """Return the files in order, and for each partition column its value in each file."""
    roots, files = list_locations(storage, paths), []
    for root in roots:
        root_files = _describe_files(storage, root)
        # A `split` partition becomes a column, so its rows stay distinguishable.
        names = sorted({file.split for file in root_files if "split" not in file.partition})
        if split is None and len({find_split_kind(name) or name for name in names}) > 1 and find_split_name(names):
            raise InputError(f"{root.name} has the splits {', '.join(names)}: pass split= with one of them, or 'all'")
        files += root_files
    if not files:
        raise InputError(f"there are no Parquet files in {[root.name for root in roots]}")
    if split not in (None, DEFAULT_SPLIT):
        selected_splits = select_split(roots[0].name, {file.split for file in files}, str(split))
        files = [file for file in files if file.split in selected_splits]
    partitions = {}
    for name in dict.fromkeys(name for file in files for name in file.partition):
        values = pa.chunked_array([[file.partition.get(name) for file in files]], pa.string())
        partitions[name] = values if (integers := parse_integers(values)) is None else integers
    return [file.info for file in files], partitions


def _describe_files(storage: Storage, listing: Listing) -> list[_DataFile]:
    matches = [file for file in listing.files if not listing.is_directory or _is_parquet_file(storage, *file)]
    directories = [path.parts[:-1] for path, _ in matches]
    partitions = {directory: _parse_partition(directory) for directory in set(directories)}
    common_depth = len(Path(os.path.commonpath([Path(*directory) for directory in partitions] or [Path()])).parts)
    files = []
    for (path, info), directory in zip(matches, directories, strict=True):
        partition = partitions[directory]
        files.append(_DataFile(info, partition.get("split") or _infer_split(directory, path, common_depth), partition))
    return files


def _parse_partition(directory: tuple[str, ...]) -> dict[str, str | None]:
    if not (keys := dict.fromkeys(part.partition("=")[0] for part in directory if "=" in part)):
        return {}
    import pyarrow.dataset as ds  # Imported lazily, because it is slow to import.

    # Parse as strings, since Arrow would infer 7 from `id=007`.
    partitioning = ds.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    partition = ds.get_partition_keys(partitioning.parse("/".join(["", *directory, "file"])))
    return {key: partition.get(key) for key in keys}


def _infer_split(directory: tuple[str, ...], path: Path, common_depth: int) -> str:
    """Return the split of a file. All files of its dataset share the first `common_depth` parts of `directory`."""
    # A partition such as `vehicle=train` is not a split.
    directory_names = [part for part in directory if "=" not in part]
    shard = _HUGGING_FACE_SHARD.match(path.name)
    if split := find_split_name(directory_names) or (shard[1] if shard else find_split_name([path.stem])):
        return split
    distinct_directories = (part for part in directory[common_depth:] if "=" not in part)
    return next(distinct_directories, _SHARD_INDEX.sub("", path.stem))


def _is_parquet_file(storage: Storage, path: Path, info: ObjectInfo) -> bool:
    """Hive and Athena write files without a suffix. A README or an image beside the data is skipped."""
    return path.suffix.lower() in _SUFFIXES if path.suffix else storage.read_range(info, 0, 4) == b"PAR1"
