"""A column of a frame: the node that computes its values, and their metadata."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from feedframe.dataframe.plan.node import IMAGE_SIZE_KINDS, Node, NodeKind
from feedframe.dataframe.values.segmentations import Segmentations
from feedframe.dataframe.values.source_transform import create_identity_transforms
from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.rendering.cpu_renderer import Layout

Role = Literal["plain", "per-object", "boxes", "keypoints", "masks", "label-map", "views", "not-an-image"]
NODE_FIELDS = ("node", "sizes", "source_transform", "box_polygons", "replaced_sizes", "declarations")
Scaling = tuple[tuple[float, ...], tuple[float, ...]]
"""The (mean, std) with which an image was normalized. Each has one value, or one per channel."""


@dataclass(frozen=True)
class Column:
    node: Node
    role: Role = "plain"
    image_column: str | None = None
    """The column that this one annotates: an image column, or the path column of an image that is not read yet.
    With the role "plain", this is an image that `with_images` bound."""
    sizes: Node | None = None
    """For an image, its (height, width) if that needs no pixels. For a path, its `Declaration`."""
    source_transform: Node | None = None
    """The transform from source pixels to this image's pixels. See `values/source_transform.py`."""
    box_polygons: Node | None = None
    """The visible polygon of each box. See `feedframe.ops.geometry.boxes`."""
    layout: Layout | None = None
    """The image layout of a batched column."""
    is_normalized: bool = False
    scaling: Scaling | None = None
    min_visibility: float = 0.1
    """A box is dropped when the visible fraction of its area falls below this value."""
    flip_pairs: tuple[tuple[int, int], ...] = ()
    """The pairs of keypoint indices that a flip swaps."""
    skeleton: tuple[tuple[int, int], ...] = ()
    """The pairs of keypoint indices that `show` connects."""
    keypoint_names: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None
    """The class names that the integers of this column index."""
    mask_sources: tuple[Segmentations, ...] = ()
    """The polygons and RLEs to which the `box_polygons` state of masks refers. Empty if the state holds pixels."""
    mask_stride: int = 1
    """The number of image pixels per mask pixel, along each axis."""
    refits_boxes: bool = True
    """Whether these masks determine the boxes of their objects after a geometric step."""
    transformed_from: str | None = None
    """The image that a geometric step with `into=` transformed into this one. Its annotations do not apply here."""
    replaced_sizes: Node | None = None
    """The `sizes` of the image that `map` replaced with this column. Inspected, but never evaluated."""
    declarations: Node | None = None
    """The `Declaration` with which an image was read. Its masks use the same EXIF convention."""
    fill: float | None = None
    """The value of a mask in padded areas, or None for the default of its role and dtype."""

    @property
    def is_image(self) -> bool:
        """Whether an image step produced this column. The `sizes` of a path column are only declared."""
        return bool(self.source_transform or (self.sizes and _is_image_size(self.sizes)))

    @property
    def has_images(self) -> bool:
        """Whether it is known to hold pixels or encoded image files."""
        return self.is_image or self.role in ("masks", "label-map", "views") or has_encoded_files(self.node)

    @property
    def latest_sizes(self) -> Node | None:
        """The `sizes` of this image, or of the image that it replaced."""
        return self.sizes if self.is_image else self.replaced_sizes

    @property
    def is_per_object(self) -> bool:
        return self.role in ("per-object", "boxes", "keypoints", "masks")

    @property
    def is_geometric(self) -> bool:
        """Whether this is an annotation that geometric transforms of its image change."""
        return self.role in ("boxes", "keypoints", "masks", "label-map")

    @property
    def has_vector_masks(self) -> bool:
        return bool(self.box_polygons and self.mask_sources)

    def with_nodes(self, transform: Callable[[Node], Node]) -> Self:
        """Return a copy with `transform` applied to each of the column's nodes."""
        nodes: dict[str, Any] = {name: transform(node) for name in NODE_FIELDS if (node := getattr(self, name))}
        return replace(self, **nodes)


def with_source_geometry(column: Column, get_sizes: Callable[[Any, Any], Sizes]) -> Column:
    """Add the `sizes` and `source_transform` nodes of an untransformed image to `column`."""
    sizes = Node(NodeKind.IMAGE_SIZE, "sizes", get_sizes, (column.node,))
    identity = Node(NodeKind.COMPUTE, "source_transform", lambda _, sizes: create_identity_transforms(sizes), (sizes,))
    return replace(column, sizes=sizes, source_transform=column.source_transform or identity)


def unify_mask_states(columns: list[Column]) -> list[Column]:
    """Return `columns` with states that can be concatenated: all of them vector masks, or none."""
    if all(column.has_vector_masks for column in columns):
        sources = tuple(dict.fromkeys(source for column in columns for source in column.mask_sources))
        return [replace(column, mask_sources=sources) for column in columns]
    return [replace(column, box_polygons=None) if column.has_vector_masks else column for column in columns]


def has_encoded_files(node: Node) -> bool:
    return (
        any(map(has_encoded_files, node.indirect_inputs)) if node.kind is NodeKind.CONCAT else node.reads_encoded_files
    )


def _is_image_size(sizes: Node) -> bool:
    if sizes.kind is NodeKind.CONCAT:
        return all(map(_is_image_size, sizes.indirect_inputs))
    return sizes.kind in IMAGE_SIZE_KINDS
