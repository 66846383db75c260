"""Renames, merges and drops classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.annotations import Annotations, FormerClass
from feedframe.dataframe.values.column_values import compute_offsets
from feedframe.ops.errors import InputError
from feedframe.ops.validation import normalize_names

DROPPED = -1


def resolve_class_mapping(
    old_classes: Sequence[str], mapping: Mapping[str, str | None], classes: Iterable[str] | None = None
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Return the new classes, and the new label of each of `old_classes` or `DROPPED`."""
    if not isinstance(mapping, Mapping):
        raise InputError(f"mapping must be a dict such as {{'old': 'new', 'junk': None}}, but is {mapping!r:.60}")
    for old_name, new_name in mapping.items():
        if old_name not in old_classes:
            raise InputError(f"there is no class {old_name!r}; the classes are {', '.join(old_classes):.2000}")
        if not (new_name is None or (isinstance(new_name, str) and new_name.strip())):
            raise InputError(f"{old_name!r} must map to a class name, or to None to drop it, not to {new_name!r}")
    targets = [mapping.get(name, name) for name in old_classes]
    remaining = tuple(dict.fromkeys(name for name in targets if name is not None))
    new_classes = remaining if classes is None else normalize_names(classes)
    label_by_name = {name: label for label, name in enumerate(new_classes)}
    if not new_classes:
        raise InputError("mapping must retain at least one class")
    if len(label_by_name) < len(new_classes) or not label_by_name.keys() >= set(remaining):
        raise InputError(f"classes must be unique and include {list(remaining)}, but is {list(new_classes)}")
    return new_classes, np.array([DROPPED if name is None else label_by_name[name] for name in targets], np.int64)


def map_annotation_classes(
    annotations: Annotations, classes: tuple[str, ...], new_labels: NDArray[np.int64]
) -> Annotations:
    """Apply the result of `resolve_class_mapping`.

    A merged class has the category id of the class that already had its name, or else that of its first member.
    """
    names = [None if label == DROPPED else classes[label] for label in new_labels.tolist()]
    former_classes = list(map(FormerClass, annotations.classes, annotations.category_ids, names, strict=True))
    id_by_name: dict[str | None, int | str] = {}
    for former in sorted(former_classes, key=lambda former: former.name != former.new_name):
        id_by_name.setdefault(former.new_name, former.category_id)
    unused_id = annotations.get_unused_category_id()
    category_ids = tuple(id_by_name.get(name, unused_id + label) for label, name in enumerate(classes))
    new_names: dict[str | None, str | None] = dict(zip(annotations.classes, names, strict=True))
    earlier_classes = (
        former._replace(new_name=new_names.get(former.new_name)) for former in annotations.former_classes
    )
    labels = new_labels[annotations.labels]
    is_retained = labels != DROPPED
    return replace(
        annotations,
        classes=classes,
        category_ids=category_ids,
        former_classes=(*earlier_classes, *former_classes),
        offsets=compute_offsets(is_retained)[annotations.offsets],
        locations=None,
        **annotations.select_objects(is_retained) | {"labels": labels[is_retained]},
    )
