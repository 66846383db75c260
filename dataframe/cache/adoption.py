"""Finds the cache file that release 0.1.0 wrote for a pipeline with `concat`.

That release named the file by a pickle of its own closures, including their bytecode and source paths. No other
version can compute that name, so the file is identified by its layout, its version tokens and its pixels.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from feedframe.dataframe.cache.dependencies import CacheDependencies
from feedframe.dataframe.cache.store import ImageStore
from feedframe.dataframe.plan.node import NodeKind
from feedframe.dataframe.values.column_values import to_rows
from feedframe.dataframe.values.pillow_conversion import convert_index_arrays_to_rgb
from feedframe.ops.image.recipe import Recipe

_COMPARED_ROW_COUNT = 256


def adopt_released_file(store: ImageStore, dependencies: CacheDependencies) -> ImageStore:
    """Return `store`, or its replacement if it is empty and exactly one unclaimed file has the same images."""
    if not store.is_empty_on_disk or not dependencies.has_concat or dependencies.has_untracked_inputs:
        return store
    matches = []
    for path in store.list_unclaimed_files():
        with suppress(Exception):  # A truncated file or a failing row is not a match.
            if _has_same_images(path, store, dependencies):
                matches.append(path)
    return store.reopen(matches[0] if len(matches) == 1 else None)


def _has_same_images(path: Path, store: ImageStore, dependencies: CacheDependencies) -> bool:
    content = np.memmap(path, np.uint8, "r")
    rows, entries = store.parse_index(content)
    is_current = entries["version_token"] == dependencies.compute_version_tokens(dependencies.create_chunk(rows))
    rows, entries = rows[is_current], entries[is_current]
    # A user's function may have changed for any row, so a sample is not enough evidence.
    if not len(rows) or (dependencies.calls_user_code and len(rows) > _COMPARED_ROW_COUNT):
        return False
    # If another `max_side` changes any image, it changes the largest one.
    sides = np.maximum(entries["shape"][:, :2].max(axis=1), entries["sizes"].max(axis=(1, 2), initial=0))
    indices = [sides.argmax(), *np.random.default_rng(0).permutation(len(rows))[:_COMPARED_ROW_COUNT]]
    return all(_has_same_pixels(content, entries[index], rows[index], dependencies) for index in indices)


def _has_same_pixels(content: np.ndarray, entry: np.void, row: int, dependencies: CacheDependencies) -> bool:
    values, source = dependencies.create_chunk(np.array([row]))[dependencies.target], None
    if isinstance(values, Recipe) and dependencies.target.kind is NodeKind.LAZY_IMAGE_READ:
        source = values.sources[0, 0]
    if entry["max_reduction"] != getattr(source, "max_reduction", 1):
        return False
    slot = int(np.flatnonzero(entry["offsets"])[0])
    if source is not None and entry["max_reduction"] > 1:  # A JPEG may be cached only at a reduced scale.
        pixels, shape = source.decode_pixels(1 << slot), (*source.size, 3)
        if tuple(entry["flipped_axes"]) != tuple(source.flipped_axes):
            return False
    else:
        pixels = np.asarray(convert_index_arrays_to_rgb(to_rows(values))[0])
        shape = pixels.shape
    cached_pixels = np.ndarray(pixels.shape, np.uint8, content, entry["offsets"][slot])
    return tuple(entry["shape"]) == shape and pixels.dtype == np.uint8 and np.array_equal(pixels, cached_pixels)
