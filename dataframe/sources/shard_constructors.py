"""The class methods that create a frame from tar shards or Parquet files, on disk or in object storage."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Literal, Self

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.step_recording import describe_call
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.storage import Storage, StorageOptions
from feedframe.ops.validation import normalize_names


class ShardSourceMixin(FrameBase):
    @classmethod
    def from_webdataset(
        cls,
        shards: StrPath | Iterable[StrPath],
        columns: str | Iterable[str] | Mapping[str, str] | None = None,
        *,
        missing: Literal["error", "none"] = "error",
        write_index: bool = False,
        storage_options: StorageOptions | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame from uncompressed tar shards in the WebDataset layout.

        The adjacent members `0001.jpg` and `0001.cls` are one row, with the key "0001" and the fields `jpg` and `cls`.
        Each shard is indexed once. Its index is kept in the cache directory, or read from beside the shard.

        Args:
            shards: A path or URL, a directory, a glob, a brace pattern such as `train-{000..099}.tar`, or a list.
            columns: The fields to read, or a dict from column names to fields. In `{"image": "jpg;png"}`, a row takes
                the first field that it has.
            missing: If a row lacks a field, "error" raises when it is read, and "none" gives None.
            write_index: If true, index the shards again and write each index beside its shard, for other machines.
            storage_options: The credentials, endpoint and other options of the object store.
            seed: The seed of all random steps.

        Returns:
            A frame with the column `key` and one column per field. Fields that end in `cls`, `txt`, `json`, `npy`
            or `npy.gz` are decoded, and the others are bytes, which `read_image` accepts.

        Raises:
            InputError: If a shard is compressed, truncated or not a tar file, or the index beside it is stale.
            OSError: If a request is denied or keeps failing, or, during iteration, if a shard has changed.

        Example:
            >>> DataFrame.from_webdataset("s3://pets/train-{000..099}.tar").shuffle().read_image("jpg")
        """
        from feedframe.dataframe.sources.webdataset import build_plan_from_webdataset

        call, storage = _describe_source_call("from_webdataset", shards), Storage(storage_options)
        return cls.from_plan(build_plan_from_webdataset(shards, columns, missing, write_index, storage, seed, call))

    @classmethod
    def from_parquet(
        cls,
        path: StrPath | Iterable[StrPath],
        columns: str | Iterable[str] | None = None,
        *,
        split: str | None = None,
        box_format: Literal["xyxy", "xywh"] | None = None,
        storage_options: StorageOptions | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame from Parquet files. A loop reads only the row groups and columns that it needs.

        Hive partitions such as `year=2024/` become columns. `read_image` accepts encoded images, stored as
        bytes or in Hugging Face's `{bytes, path}` layout.

        Args:
            path: A path or URL, a directory, a glob, a brace pattern, or a list of those.
            columns: The columns to read. By default, all of them.
            split: Selects the files or directories named `train`, `test` and so on. "all" reads every split.
            box_format: The pixel coordinates in `objects.bbox` of a Hugging Face detection dataset. If set, `objects`
                becomes `boxes`, `labels` and a column for each other field, which are transformed with the image.
            storage_options: The credentials, endpoint and other options of the object store.
            seed: The seed of all random steps.

        Returns:
            A frame with the selected columns.

        Raises:
            InputError: If a file is not valid Parquet, or there are several splits and `split` selects none.
            OSError: If a request is denied or keeps failing, or, during iteration, if a file has changed.

        Example:
            >>> DataFrame.from_parquet("data", split="train").read_image("image")
        """
        from feedframe.dataframe.sources.parquet import build_plan_from_parquet

        names = None if columns is None else normalize_names(columns)
        call = _describe_source_call("from_parquet", path, **({} if split is None else {"split": split}))
        storage = Storage(storage_options)
        return cls.from_plan(build_plan_from_parquet(path, names, split, box_format, storage, seed, call))


def _describe_source_call(name: str, location: object, **keywords: str) -> str:
    return describe_call(name, str(location) if isinstance(location, PathLike) else location, **keywords)
