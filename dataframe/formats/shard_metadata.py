"""The metadata with which tar shards and Parquet files declare their class names and annotation columns."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from feedframe.dataframe.values.keypoints import IndexPairs
from feedframe.ops.errors import InputError
from feedframe.ops.io.object_requests import ObjectInfo

METADATA_VERSION = 1
TAR_METADATA_MEMBER = "__feedframe__"
"""The name has no dot, so other WebDataset readers skip the member."""
PARQUET_METADATA_KEY = b"feedframe"
INCOMPLETE_MARKER = "feedframe-incomplete"
"""The file that `to_webdataset` keeps in its directory until all shards are written."""

type BoxFormat = Literal["xyxy", "xywh"]


class KeypointPairs(msgspec.Struct):
    flip_pairs: IndexPairs = ()
    skeleton: IndexPairs = ()
    names: tuple[str, ...] = ()


class ShardMetadata(msgspec.Struct, kw_only=True):
    version: int = METADATA_VERSION
    classes: list[str] | None = None
    fields: dict[str, str] = {}
    """The tar field of each column whose name differs from it, such as {"boxes": "boxes.npy"}."""
    image: str | None = None
    """The column of encoded images that the columns in `roles` annotate."""
    roles: dict[str, Literal["boxes", "per-object", "keypoints", "masks", "label-map"]] = {}
    keypoint_pairs: dict[str, KeypointPairs] = {}
    exif: Literal["apply", "ignore"] = "apply"
    """Whether the annotations refer to the image after or before its EXIF orientation is applied."""

    @property
    def compressed_columns(self) -> list[str]:
        """The columns whose arrays are stored as `npy.gz` files, because they are large and mostly constant."""
        return [name for name, role in self.roles.items() if role in ("masks", "label-map")]


class _VersionHeader(msgspec.Struct):
    version: int


def parse_shard_metadata(shards: Sequence[ObjectInfo], contents: Sequence[bytes | None]) -> ShardMetadata:
    """Return the metadata on which `shards` agree. `contents` has None for a shard that declares none."""
    shards_by_content = dict(zip(contents, shards, strict=True))
    parsed = {info.name: _parse_content(info.name, content) for content, info in shards_by_content.items() if content}
    first_name, first = next(iter(parsed.items()), ("", ShardMetadata()))
    for name, metadata in parsed.items():
        if keys := [key for key in first.__struct_fields__ if getattr(first, key) != getattr(metadata, key)]:
            raise InputError(f"{first_name} and {name} declare different {' and '.join(keys)}; open them separately")
    return first


def _parse_content(shard_name: str, content: bytes) -> ShardMetadata:
    try:
        version = msgspec.json.decode(content, type=_VersionHeader).version
        if version == METADATA_VERSION:
            return msgspec.json.decode(content, type=ShardMetadata)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{shard_name}: invalid Feedframe metadata ({error})") from None
    raise InputError(f"{shard_name}: the metadata has version {version}, but only {METADATA_VERSION} is supported")
