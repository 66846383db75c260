"""Lists the images under a directory of a bucket."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from feedframe.dataframe.plan.versioned_node import VersionedNode
from feedframe.dataframe.sources.memory import create_source_node
from feedframe.ops.codecs.image_decoder import IMAGE_SUFFIXES, is_visible_directory
from feedframe.ops.io.storage import Storage, StorageOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedUrlNode(VersionedNode):
    """URLs from the listing of a `directory` that the caller named, which `read_image` may therefore fetch."""

    directory: str
    storage_options: StorageOptions | None = field(repr=False)


class BucketTree:
    """Lists a bucket as `LocalTree` lists a file system."""

    separator = "/"

    def __init__(self, root: str, storage_options: StorageOptions | None) -> None:
        self._root, self._storage_options, self._storage = root, storage_options, Storage(storage_options)
        self._subdirectories: dict[str, list[str]] = {}
        self._versions: dict[str, str] = {}

    def list_subdirectories(self, directory: str) -> list[str]:
        if directory not in self._subdirectories:
            names = (url.rpartition("/")[2] for url in self._storage.list_children(directory)[1])
            self._subdirectories[directory] = sorted(filter(is_visible_directory, names))
        return self._subdirectories[directory]

    def find_images(self, directory: str) -> list[str]:
        prefix_length = len(directory.rstrip("/")) + 1
        self._versions = {
            info.location: info.version
            for info in self._storage.list_objects(directory)
            if info.location.lower().endswith(IMAGE_SUFFIXES)
            and all(map(is_visible_directory, info.location[prefix_length:].split("/")))
        }
        return list(self._versions)

    def create_path_node(self, urls: list[str]) -> ListedUrlNode:
        """The version tokens come from the listing, so a cache hit needs no request."""
        source = create_source_node("path", urls)
        digests = (hashlib.blake2b(f"{url} {self._versions[url]}".encode(), digest_size=8).digest() for url in urls)
        return ListedUrlNode(
            source.kind,
            source.label,
            source.compute,
            hints=source.hints,
            get_version_tokens=np.frombuffer(b"".join(digests), "<i8").take,
            identity=self._root.encode(),
            directory=self._root,
            storage_options=self._storage_options,
        )
