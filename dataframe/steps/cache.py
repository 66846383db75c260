"""The `cache` step, which replaces image nodes in a plan with cache lookups."""

import os
import pickle
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from feedframe.dataframe.cache import label_maps
from feedframe.dataframe.cache.dependencies import CacheDependencies
from feedframe.dataframe.cache.fingerprint import compute_fingerprint
from feedframe.dataframe.cache.lookup import CacheReader
from feedframe.dataframe.cache.store import ImageStore, list_store_names, rename_store
from feedframe.dataframe.cache.verification import Verifier, require_deterministic
from feedframe.dataframe.execution.context import Chunk
from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan, StepKind
from feedframe.dataframe.plan.node import (
    MAX_CHUNK_ROWS,
    ChunkEstimates,
    GpuCacheNode,
    Node,
    NodeKind,
    SchedulingHints,
    collect_dependencies,
    create_chunk_limit,
)
from feedframe.dataframe.plan.planner import substitute_nodes
from feedframe.dataframe.plan.step_recording import record_step
from feedframe.dataframe.steps.images.annotations.transformer import InitialStateNode
from feedframe.dataframe.steps.images.transform_nodes import add_geometric_transform
from feedframe.ops.errors import InputError
from feedframe.ops.geometry import transforms
from feedframe.ops.geometry.filters import Filter
from feedframe.ops.gpu_rendering.mirror import DeviceMirror
from feedframe.ops.io.files import StrPath
from feedframe.ops.runtime import gpu
from feedframe.ops.runtime.devices import Device, resolve_device
from feedframe.ops.runtime.lazy_imports import TorchDevice
from feedframe.ops.validation import require_integer


@record_step(StepKind.CACHE, is_per_row=True)
def cache[Frame: FrameBase](
    self: Frame,
    column: str,
    directory: StrPath | None = None,
    max_side: int | None = None,
    *,
    max_bytes: int | None = None,
    version: str | int | None = None,
    device: Device | None = None,
    max_device_bytes: int | None = None,
) -> Frame:
    """Store decoded images or label maps in one memory map that all threads and processes of a machine share.

    The cache changes no value, and is invalidated when a file or an earlier step changes. When it is full, or
    memory or disk space is low, the remaining images are decoded as usual.

    If a function or a dataset produces the images, each loop first recomputes a few cached rows, and a mismatch
    starts a new cache. A random function or dataset is rejected.

    Args:
        column: The image column, or a column of label maps, which are stored with their dtype and original size.
        directory: A directory for a persistent cache. By default, the cache is in memory until its last user exits.
        max_side: If set, larger images and their annotations are first downscaled to this long side.
        max_bytes: The maximum size of the cache.
        version: Identifies the files that the cache cannot track: those that a function or a dataset opens itself,
            and URLs that `from_folder` did not list. It is required to store such images in `directory`. Change it
            when the files change.
        device: A CUDA GPU that keeps a copy of the cache, from which `batch(device=)` renders without uploading pixels.
        max_device_bytes: The maximum size of that copy. The default is a quarter of the GPU's memory.

    Returns:
        A new frame that reads `column` through the cache.

    Raises:
        InputError: If `column` is random, already cached or neither images nor label maps, if the cache cannot be
            created, or if `directory` is set and changes to the images cannot be detected.

    Example:
        >>> frame.read_image("path").cache("image", max_side=640).random_resized_crop("image", 224)
    """
    plan = self.plan
    _require_cacheable(plan, column)
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise InputError(f"directory must be a path, but is {directory!r}")
    max_bytes = None if max_bytes is None else require_integer("max_bytes", max_bytes, minimum=0)
    gpu_budget = _resolve_gpu_budget(device, max_device_bytes)
    target, label_node = plan.get_column(column).node, None
    if plan.get_column(column).role == "label-map":
        if max_side is not None or device is not None:
            raise InputError(f"{column!r} holds label maps; pass max_side= and device= to the cache of their image")
        label_node = _find_untransformed_maps(plan, column)
        target = label_maps.create_encoding_node(column, label_node)
    elif max_side is None:
        # Cache below the recipe steps, so that they still fuse with later steps.
        while target.kind in (NodeKind.RECIPE_TRANSFORM, NodeKind.RECIPE_CONVERSION):
            target = target.inputs[0]
    else:
        max_side = require_integer("max_side", max_side)
        plan = add_geometric_transform(plan, "max_side", column, None, partial(_create_downscale, max_side))
        target = plan.get_column(column).node

    if (label_node or target).kind is NodeKind.CACHE:
        raise InputError(f"column {column!r} is cached already")

    dependencies = CacheDependencies(plan, target, pixel_node=label_node)
    size_nodes = () if label_node else _find_size_nodes(plan, target)
    if directory is not None and version is None and dependencies.has_untracked_inputs:
        raise InputError(
            f"a cache in a directory must detect changed images, but cannot track the inputs of {column!r}. Use "
            "read_image, or pass version= and change it when the images change"
        )
    if directory is not None and version is None and dependencies.has_unversioned_urls:
        raise InputError(
            f"a cache in a directory must detect changed images, but {column!r} is read from URLs that from_folder "
            "did not list. Pass version=, and change it when the objects change"
        )
    options: list[object] = [max_side, len(size_nodes), str(version)]
    options += [label_maps.FORMAT_NAME] if label_node else []
    cache_directory = None if directory is None else Path(directory).expanduser().resolve()
    direct_name, name = _compute_names(dependencies, directory, options)
    stored_names = list_store_names(cache_directory) if cache_directory and dependencies.versioned_nodes else set()
    if stored_names and name not in stored_names:  # Version 0.1 identified the images in Parquet files by content.
        by_content = CacheDependencies(plan, target, uses_versions=False, pixel_node=label_node)
        if stored_names.intersection(names := _compute_names(by_content, directory, options)):
            dependencies, (direct_name, name) = by_content, names
    if dependencies.calls_user_code:
        require_deterministic(plan, column, target)
    try:
        if cache_directory and name != direct_name:  # Version 0.1 named every file by its direct digest.
            rename_store(cache_directory, direct_name, name)
        store = ImageStore(cache_directory, name, plan.order.source_length, len(size_nodes), max_bytes)
    except OSError as error:
        raise InputError(f"cannot keep a cache in {directory or 'memory'}: {error.strerror}") from None

    verifier = Verifier(column, target, dependencies, store)
    reader = CacheReader(column, target, size_nodes, dependencies, verifier, create_chunk_limit([target]))
    get_chunk_rows = partial(_get_gpu_chunk_rows, reader) if gpu_budget else reader.get_chunk_rows
    hints = SchedulingHints(get_chunk_rows=get_chunk_rows)
    create_node: Callable[..., Node] = Node
    if gpu_budget:
        create_node = partial(GpuCacheNode, mirror=DeviceMirror(lambda: verifier.store, *gpu_budget))
    indirect_inputs = (target, *size_nodes, *dependencies.nodes)
    images = create_node(NodeKind.CACHE, "cache", reader.read_images, indirect_inputs=indirect_inputs, hints=hints)
    replacements = {label_node: label_maps.create_decoding_node(images)} if label_node else {target: images}
    for index, node in enumerate(size_nodes):
        compute = partial(reader.read_sizes, index)
        indirect_inputs = (node, *dependencies.nodes)
        replacements[node] = Node(NodeKind.CACHE, "cache", compute, indirect_inputs=indirect_inputs, hints=hints)
    return self.with_plan(substitute_nodes(plan, replacements))


def _require_cacheable(plan: Plan, name: str) -> None:
    column = plan.get_column(name)
    if column.role not in ("plain", "label-map"):
        raise InputError(
            f"cache requires an image column or label maps, but column {name!r} has the role {column.role!r}"
        )
    if random_node := next((node for node in collect_dependencies([column.node]) if node.is_random), None):
        raise InputError(
            f"column {name!r} is random because of {random_node.label}, so a cache would repeat one result in every "
            "epoch; call cache before that step"
        )


def _find_untransformed_maps(plan: Plan, name: str) -> Node:
    """Return the node of the label maps before their geometric steps, so that those still fuse with later steps."""
    column = plan.get_column(name)
    if (state := column.box_polygons) is None:
        return column.node
    while not isinstance(state, InitialStateNode):
        if not state.inputs:
            raise InputError(f"cache cannot track the inputs of {state.label}; call cache before that step")
        state = state.inputs[0]
    return state.inputs[0]


def _resolve_gpu_budget(device: Device | None, max_bytes: int | None) -> tuple[TorchDevice, int] | None:
    """Return the GPU that keeps a copy of the cache and the maximum size of the copy, or None for no copy."""
    if max_bytes is not None:
        max_bytes = require_integer("max_device_bytes", max_bytes, minimum=0)
        if device is None:
            raise InputError("max_device_bytes limits the cache's copy on a GPU; also pass device='cuda'")
    if device is None or not gpu.is_gpu(resolved := resolve_device(device)):
        return None
    return resolved, gpu.get_memory_bytes(resolved) // 4 if max_bytes is None else max_bytes


def _get_gpu_chunk_rows(reader: CacheReader, estimates: ChunkEstimates) -> int:
    """Hits cost the host no pixel work, so a batch of them is rendered by one launch."""
    return MAX_CHUNK_ROWS if estimates.get(reader) else reader.get_chunk_rows(estimates)


def _create_downscale(max_side: int, chunk: Chunk, sizes: transforms.Sizes) -> list[transforms.GeometricTransform]:
    scales = np.minimum(1, max_side / sizes.max(axis=1, keepdims=True))
    transform = transforms.create_resize(sizes, np.maximum(1, np.rint(sizes * scales)))
    return [replace(transform, filters=np.where(scales[:, 0] < 1, transform.filters, Filter.COPY))]


def _compute_names(dependencies: CacheDependencies, directory: StrPath | None, options: list[object]) -> list[str]:
    """Return the name of the store by the direct and by the extended digest."""
    try:
        return [compute_fingerprint([digest, *options]).hex() for digest in dependencies.compute_digests()]
    except pickle.PicklingError as error:
        if directory is None:
            return [secrets.token_hex(16)] * 2  # Without a digest, only forked processes can share this cache.
        raise InputError(
            "a cache in a directory must detect changes to earlier steps, but one uses a value that cannot be "
            f"compared ({error}); omit directory, or call cache before that step"
        ) from None


def _find_size_nodes(plan: Plan, target: Node) -> tuple[Node, ...]:
    """Return the nodes that compute only the image size of `target` or of one of its dependencies."""
    target_dependencies = set(collect_dependencies([target], include_indirect=False))
    columns = plan.columns.values()
    output_nodes = [node for column in columns for node in (column.node, column.sizes, column.source_transform) if node]
    nodes = collect_dependencies(output_nodes, include_indirect=False)
    return tuple(node for node in nodes if node.kind is NodeKind.IMAGE_SIZE and node.inputs[0] in target_dependencies)
