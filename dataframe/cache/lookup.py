"""Reads the rows of a chunk from the store, and computes and stores the missing ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.cache.dependencies import CacheDependencies, VersionTokens
from feedframe.dataframe.cache.encoded_files import append_encoded_file, read_encoded_file
from feedframe.dataframe.cache.store import Entries, ImageStore
from feedframe.dataframe.cache.verification import Verifier, to_uint8_images
from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.node import ChunkEstimates, ChunkLimit, Node, NodeKind, collect_dependencies
from feedframe.dataframe.values.column_values import Indices, as_recipe, to_rows
from feedframe.ops.codecs.jpeg import Window, compute_reduced_shape
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.image.recipe import Recipe
from feedframe.ops.rendering.layer import are_lazy
from feedframe.ops.rendering.lazy_sources import LazySource

_HIT_CHUNK_ROW_COUNT = 64

_Pixels = NDArray[np.uint8]


class Lookup(NamedTuple):
    store: ImageStore | None
    """None if the iteration bypasses the cache."""
    entries: Entries
    hit_indices: Indices
    miss_indices: Indices
    miss_chunk: Chunk | None
    """The rows at `miss_indices`, for which the uncached nodes are evaluated. None unless there are also hits."""


@dataclass(frozen=True, eq=False)
class CacheReader:
    """Provides the `compute` functions of the nodes that replace `target` and the nodes in `sizes`."""

    column: str
    target: Node
    sizes: tuple[Node, ...]
    dependencies: CacheDependencies
    verifier: Verifier
    miss_limit: ChunkLimit

    def get_chunk_rows(self, estimates: ChunkEstimates) -> int:
        """Cache hits allocate no pixels, so larger chunks can amortize the per-chunk overhead."""
        return estimates.get(self) or self.miss_limit(estimates)

    def read_sizes(self, index: int, chunk: Chunk) -> Sizes:
        lookup = self._look_up_entries(chunk)
        sizes = lookup.entries["sizes"][:, index].astype(np.int64)
        if len(lookup.miss_indices):
            sizes[lookup.miss_indices] = np.asarray((lookup.miss_chunk or chunk)[self.sizes[index]])
        return sizes

    def read_images(self, chunk: Chunk) -> Recipe:
        store, entries, hit_indices, miss_indices, miss_chunk = self._look_up_entries(chunk)
        if store and not len(miss_indices):
            return self._create_hit_recipe(store, chunk, entries)
        miss_recipe = self._create_miss_recipe(store, miss_chunk or chunk, entries["version_token"][miss_indices])
        if store is None or miss_chunk is None:
            return miss_recipe
        hit_recipe = self._create_hit_recipe(store, Chunk(chunk.context, chunk.keys[hit_indices]), entries[hit_indices])
        return Recipe.concatenate([hit_recipe, miss_recipe]).take(np.argsort([*hit_indices, *miss_indices]))

    def _look_up_entries(self, chunk: Chunk) -> Lookup:
        def compute_lookup() -> Lookup:
            tokens = self.dependencies.compute_version_tokens(chunk)
            store = self.verifier.get_store(chunk, tokens)
            entries, is_hit = (store or self.verifier.store).read_entries(chunk.rows, tokens)
            is_hit &= store is not None
            entries["version_token"] = tokens
            hit_indices, miss_indices = np.flatnonzero(is_hit), np.flatnonzero(~is_hit)
            chunk.context.estimates[self] = 0 if len(miss_indices) else _HIT_CHUNK_ROW_COUNT
            # If every row misses, callers use `chunk` itself. Storing it here would create a reference cycle.
            is_mixed = len(hit_indices) and len(miss_indices)
            miss_chunk = Chunk(chunk.context, chunk.keys[miss_indices]) if is_mixed else None
            return Lookup(store, entries, hit_indices, miss_indices, miss_chunk)

        return chunk.get_or_compute(self, compute_lookup)

    def _create_hit_recipe(self, store: ImageStore, chunk: Chunk, entries: Entries) -> Recipe:
        """Full-size images are referenced by address. The scale of a JPEG is selected later, by the renderer."""
        shapes, offsets = entries["shape"].astype(np.int64), entries["offsets"]
        is_lazy = entries["max_reduction"] > 1
        context, keys = chunk.context, chunk.keys  # Capturing `chunk` would create a reference cycle.

        def decode_missing_scale(index: int, reduction: int) -> _Pixels:
            row = slice(index, index + 1)
            row_chunk = Chunk(context, keys[row])
            if content := self._stores_encoded_files and read_encoded_file(store, entries[index]):
                row_chunk.get_or_compute(self.target.inputs[0], lambda: [content])
            recipe = self._create_miss_recipe(store, row_chunk, entries["version_token"][row], is_first_scale=False)
            return cast(LazySource, recipe.sources[0, 0]).decode_pixels(reduction)

        sources = np.full(len(entries), store, object)
        create_source = partial(_CachedJpegSource, _Hits(store, entries, decode_missing_scale))
        sources[is_lazy] = np.fromiter(map(create_source, np.flatnonzero(is_lazy).tolist()), object)
        channel_counts = np.unique(shapes[:, 2]).tolist() or [3]
        if len(channel_counts) > 1:
            raise InputError(f"the images of column {self.column!r} have different channel counts: {channel_counts}")
        recipe = Recipe.from_sources(sources, shapes[:, :2], channel_counts[0], np.dtype(np.uint8))
        recipe.layers["address"][:, 0] = np.where(offsets[:, 0] > 0, store.address + offsets[:, 0], 0)
        recipe.layers["reducible"][:, 0] = is_lazy
        recipe.layers["row_bytes"][:, 0] = shapes[:, 1] * shapes[:, 2]
        return recipe

    @cached_property
    def _stores_encoded_files(self) -> bool:
        """Whether reading a row's file a second time would fetch a whole block."""
        is_lazy = self.target.kind is NodeKind.LAZY_IMAGE_READ
        return is_lazy and any(node.hints.buffers_blocks for node in collect_dependencies(self.target.inputs[:1]))

    def _create_miss_recipe(
        self, store: ImageStore | None, chunk: Chunk, tokens: VersionTokens, *, is_first_scale: bool = True
    ) -> Recipe:
        recipe = chunk[self.target]
        if not (isinstance(recipe, Recipe) and self.target.kind is NodeKind.LAZY_IMAGE_READ):
            recipe = as_recipe(to_uint8_images(self.column, recipe))  # Render any transforms before storing.
        if store is None or store.is_full:
            return recipe
        entries = np.zeros(len(chunk), store.entry_dtype)
        entries["version_token"], entries["max_reduction"] = tokens, 1
        entries["shape"] = np.column_stack([recipe.sizes, np.full(len(chunk), recipe.channels)])
        for size_index, node in enumerate(self.sizes):
            entries["sizes"][:, size_index] = chunk[node]
        sources = recipe.sources.copy()
        files = to_rows(chunk[self.target.inputs[0]]) if is_first_scale and self._stores_encoded_files else None
        for index, (row, is_lazy) in enumerate(zip(chunk.rows.tolist(), are_lazy(recipe.layers), strict=True)):
            entry, source = entries[index : index + 1], sources[index, 0]
            if is_lazy:
                entry["max_reduction"], entry["flipped_axes"] = source.max_reduction, source.flipped_axes
                content = files[index] if files and source.max_reduction > 1 else None
                sources[index, 0] = _WriteThroughSource(source, partial(store.write_pixels, row, entry), content)
            else:
                store.write_pixels(row, entry, 1, source)
        return replace(recipe, sources=sources)


class _WriteThroughSource:
    """Decodes an image source and writes the pixels to the store."""

    def __init__(self, source: LazySource, write_pixels: Callable[[int, _Pixels], None], content: Any) -> None:
        """If `content` is the encoded file, as bytes, it is written too."""
        self.size, self.max_reduction, self.flipped_axes = source.size, source.max_reduction, source.flipped_axes
        self._source, self._write_pixels, self._content = source, write_pixels, content

    def decode_pixels(self, reduction: int, window: Window | None = None) -> _Pixels:
        pixels = self._source.decode_pixels(reduction)
        if pixels.shape == compute_reduced_shape(self.size, reduction):  # The renderer reports a size mismatch.
            has_content = isinstance(self._content, bytes)
            self._write_pixels(reduction, append_encoded_file(pixels, self._content) if has_content else pixels)
        return pixels


@dataclass(eq=False)
class _Hits:
    """The cached rows of a chunk."""

    store: ImageStore
    entries: Entries
    decode_missing_scale: Callable[[int, int], _Pixels]

    @cached_property
    def fields(self) -> dict[str, list[Any]]:
        """The entries as Python values, which only rows with a reduced scale need."""
        return {name: self.entries[name].tolist() for name in ("shape", "max_reduction", "flipped_axes", "offsets")}


@dataclass(slots=True, eq=False)
class _CachedJpegSource:
    """A JPEG that is cached at one or more scales."""

    hits: _Hits
    index: int

    @property
    def size(self) -> tuple[int, int]:
        return tuple(self.hits.fields["shape"][self.index][:2])

    @property
    def max_reduction(self) -> int:
        return int(self.hits.fields["max_reduction"][self.index])

    @property
    def flipped_axes(self) -> tuple[bool, bool]:
        return tuple(self.hits.fields["flipped_axes"][self.index])

    def decode_pixels(self, reduction: int, window: Window | None = None) -> _Pixels:
        if offset := self.hits.fields["offsets"][self.index][reduction.bit_length() - 1]:
            return self.hits.store.read_pixels(offset, compute_reduced_shape(self.size, reduction))
        return self.hits.decode_missing_scale(self.index, reduction)
