"""Instance masks as datasets store them: polygons and run-length encodings (RLEs), in flat arrays."""

import secrets
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.column_values import Indices, Ragged, as_ragged, compute_offsets, concatenate
from feedframe.ops.geometry.boxes import Floats, convert_boxes_to_polygons
from feedframe.ops.geometry.rasterization import Shapes, compute_shape_areas, rasterize_shapes
from feedframe.ops.geometry.transforms import Sizes

MAX_MASK_PIXELS = 1 << 30

type Segmentation = tuple[Sequence[Sequence[float]], Sequence[int]]
"""One object: its polygons as flat x, y lists and (0, 0), or one list of run lengths and the RLE's (height, width)."""
NO_RLE = (0, 0)


@dataclass(frozen=True, eq=False)
class Segmentations:
    """One mask per object. It is indexed like an array of objects. See `Shapes` for the layout."""

    parts: Ragged
    part_offsets: Indices
    rle_sizes: Sizes
    scales: Floats
    """(objects, 2): the x and y factors from the stored coordinates to image pixels."""
    key: int = field(default_factory=lambda: secrets.randbits(52), init=False)
    """Identifies this instance in float64 arrays, also after pickling."""

    @classmethod
    def from_objects(cls, objects: Iterable[Segmentation]) -> Self:
        values, lengths, part_counts, sizes = array("d"), array("q"), array("q"), array("q")
        for parts, rle_size in objects:
            for part in parts:
                values.extend(part)
                lengths.append(len(part))
            part_counts.append(len(parts))
            sizes.extend(rle_size)
        ragged, rle_sizes = Ragged(np.asarray(values), compute_offsets(lengths)), np.asarray(sizes).reshape(-1, 2)
        return cls(ragged, compute_offsets(part_counts), rle_sizes, np.ones(rle_sizes.shape))

    @classmethod
    def concatenate(cls, groups: Sequence[Self]) -> Self:
        return cls(
            as_ragged(concatenate([group.parts for group in groups])),
            compute_offsets(np.concatenate([np.diff(group.part_offsets) for group in groups])),
            np.concatenate([group.rle_sizes for group in groups]),
            np.concatenate([group.scales for group in groups]),
        )

    def __len__(self) -> int:
        return len(self.rle_sizes)

    def __getitem__(self, objects: NDArray[Any]) -> Self:
        indices = np.flatnonzero(objects) if objects.dtype == bool else objects
        starts, counts = self.part_offsets[indices], self.part_offsets[indices + 1] - self.part_offsets[indices]
        offsets = compute_offsets(counts)
        parts = self.parts.take(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts))
        return type(self)(parts, offsets, self.rle_sizes[indices], self.scales[indices])

    @property
    def is_present(self) -> NDArray[np.bool_]:
        """Whether each object has a polygon or an RLE."""
        return np.diff(self.part_offsets) > 0

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.parts.items, self.parts.offsets, self.part_offsets, self.rle_sizes)

    def scale(self, factors: Floats) -> Self:
        """Multiply each object's coordinates by its x and y `factors`."""
        return replace(self, scales=self.scales * factors)

    def get_parts(self, index: int) -> list[Floats]:
        """Return the unscaled parts of one object."""
        offsets = self.parts.offsets[self.part_offsets[index] : self.part_offsets[index + 1] + 1]
        return [self.parts.items[start:end] for start, end in pairwise(offsets.tolist())]

    def get_polygons(self, index: int) -> list[Floats]:
        """Return the (points, 2) polygons, in image pixels, of an object that is not an RLE."""
        return [part.reshape(-1, 2) * self.scales[index] for part in self.get_parts(index)]

    def rasterize(self, index: int, size: Sequence[int]) -> NDArray[np.bool_]:
        """Return the mask of one object in an image of `size`."""
        mask, matrix = np.zeros(size, bool), np.diag([*self.scales[index], 1])
        region = convert_boxes_to_polygons(np.array([[0, 0, size[1], size[0]]]))
        rasterize_shapes(self[np.array([index])].shapes, matrix[None], region, np.array([size]), mask.reshape(-1))
        return mask

    def compute_areas(self) -> Floats:
        """Return the area of each object, in image pixels."""
        return compute_shape_areas(self.shapes) * self.scales.prod(axis=1)


def encode_runs(mask: NDArray[Any]) -> list[int]:
    """Return the run lengths of the nonzero pixels of an (H, W) `mask`."""
    changes = np.flatnonzero(np.diff(mask.T.ravel() != 0, prepend=False))
    return np.diff(changes, prepend=0, append=mask.size).tolist()  # type: ignore[no-any-return]
