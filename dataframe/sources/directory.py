"""A source for the images under a directory, labeled by their subdirectories."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from feedframe.dataframe.formats.dataset_splits import find_split_kind, select_split
from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.plan.node import Node
from feedframe.dataframe.sources.bucket_directory import BucketTree
from feedframe.dataframe.sources.memory import build_source_plan, create_source_node
from feedframe.ops.codecs.image_decoder import find_images, is_visible_directory
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.storage import StorageOptions
from feedframe.ops.io.urls import is_url
from feedframe.ops.log import logger

_MAX_UNLABELED_FRACTION = 0.01
"""A larger fraction of images outside the subdirectories suggests that the subdirectories are not classes."""
_MAX_SPLIT_COUNT = 4


class _LocalTree:
    separator = os.sep
    find_images = staticmethod(find_images)

    def list_subdirectories(self, directory: str) -> list[str]:
        return sorted(filter(is_visible_directory, next(os.walk(directory), ("", [], []))[1]))

    def create_path_node(self, paths: list[str]) -> Node:
        return create_source_node("path", paths)


type _Tree = _LocalTree | BucketTree


def build_plan_from_directory(
    root: StrPath,
    classes: Iterable[str] | None,
    split: str | None,
    labels: bool,
    storage_options: StorageOptions | None,
    seed: int,
    call: str,
) -> Plan:
    root = os.fspath(root)
    tree = BucketTree(root, storage_options) if is_url(root) else _LocalTree()

    def build_plan(paths: list[str], **other_nodes: Node) -> Plan:
        return build_source_plan({"path": tree.create_path_node(paths), **other_nodes}, len(paths), seed, call)

    class_names = None if classes is None else tuple(classes)
    if class_names is not None and not labels:
        raise InputError("classes= has no effect with labels=False; pass only one of them")
    directory = _find_split_directory(tree, root, split, class_names) if labels or split is not None else root
    paths = tree.find_images(directory)
    if not paths:
        raise InputError(f"{directory}: there are no images in this directory")
    if not labels:
        return build_plan(paths)
    prefix_length = len(_join_path(tree, directory, ""))
    partitioned_paths = (path[prefix_length:].partition(tree.separator) for path in paths)
    parents = [parent if remainder else "" for parent, _, remainder in partitioned_paths]
    used_names = set(parents) - {""}
    if unlabeled_count := parents.count(""):
        if class_names is None and len(used_names) < 2:
            return build_plan(paths)
        example_path = paths[parents.index("")]
        cause = f"{unlabeled_count} of {len(paths)} images are not in a class directory, such as {example_path}"
        if not used_names or (class_names is None and unlabeled_count > max(1, _MAX_UNLABELED_FRACTION * len(paths))):
            recommendation = "pass labels=False to read all images without labels, or classes=[...] to skip these"
            raise InputError(f"{cause}; {recommendation}" if used_names else cause)
        logger.warning("%s; they are skipped. Pass labels=False to read all images without labels", cause)
        paths = [path for path, parent in zip(paths, parents, strict=True) if parent]
    if class_names is None:
        class_names = _list_classes(tree, root, directory)
    indices = {name: index for index, name in enumerate(class_names)}
    if unknown_names := sorted(used_names - set(indices)):
        raise InputError(f"{directory}: the directories {unknown_names} are not among classes={list(class_names)}")
    label_column = np.array([indices[parent] for parent in parents if parent], np.int64)
    return build_plan(paths, label=create_source_node("label", label_column)).with_classes(class_names)


def _join_path(tree: _Tree, directory: str, name: str) -> str:
    return f"{directory.removesuffix(tree.separator)}{tree.separator}{name}"


def _resolve_split_directory(tree: _Tree, root: str, name: str) -> str:
    """Extracting an archive into a directory of its own name repeats that name, as in train/train/cat."""
    directory = _join_path(tree, root, name)
    is_repeated = tree.list_subdirectories(directory) == [name]
    return _join_path(tree, directory, name) if is_repeated else directory


def _find_split_directory(tree: _Tree, root: str, split: str | None, classes: Sequence[str] | None) -> str:
    names = tree.list_subdirectories(root)
    if split is not None:
        if not names:
            raise InputError(f"{root} has no split directories, but split={split!r}")
        name, *other_names = select_split(root, names, split)
        if not other_names:
            return _resolve_split_directory(tree, root, name)
    else:
        # `train` and `test tube` may be classes among many others.
        splits = [name for name in names if find_split_kind(name) and name not in (classes or ())]
        has_several_splits = len(set(map(find_split_kind, splits))) > 1 and 2 * len(splits) >= len(names)
        # The other splits may have any name, such as `dev`, `eval` or `extra`.
        has_classes = len(names) <= _MAX_SPLIT_COUNT and any(
            len(tree.list_subdirectories(_resolve_split_directory(tree, root, name))) >= min(2, len(names))
            for name in splits
        )
        if not has_several_splits and not has_classes:
            return root
    raise InputError(
        f"{root} has the split directories {', '.join(names)}: pass split= with one of them, "
        "or classes=[...] if they are classes"
    )


def _list_classes(tree: _Tree, root: str, directory: str) -> tuple[str, ...]:
    """Include empty directories, and list the training split's classes first, so that all splits share labels."""
    splits = [] if directory == root else tree.list_subdirectories(root)
    directories = [_resolve_split_directory(tree, root, name) for name in splits if find_split_kind(name) == "train"]
    return tuple(
        dict.fromkeys(name for parent in [*directories, directory] for name in tree.list_subdirectories(parent))
    )
