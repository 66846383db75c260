"""Matches a detector's classes to a dataset's by name, because their indices usually differ."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.log import logger

UNSCORED = -1

# Darknet's other two spellings, "pottedplant" and "diningtable", differ from COCO's only by a space.
_DARKNET_SPELLINGS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def pair_classes(
    names: Sequence[str], annotations: Annotations, class_map: Mapping[str, str] | None = None
) -> NDArray[np.int64]:
    """Return the index in `annotations.classes` of each of the detector's `names`, or `UNSCORED`.

    `class_map` maps the detector's names to the dataset's, and overrides matching by name.
    """
    classes = annotations.classes
    if not class_map and tuple(names) == classes:
        return np.arange(len(classes))
    detector_index, dataset_index = NameIndex(names), NameIndex(classes)
    matches = np.array([dataset_index.find(name, exact=detector_index.is_ambiguous(name)) for name in names], np.int64)
    former_index = NameIndex([former.name for former in annotations.former_classes])
    for label in np.flatnonzero(matches == UNSCORED).tolist():
        index = former_index.find(names[label], exact=detector_index.is_ambiguous(names[label]))
        if index != UNSCORED and (new_name := annotations.former_classes[index].new_name):
            matches[label] = classes.index(new_name)
    for source, target in (class_map or {}).items():
        label, match = detector_index.find(source), dataset_index.find(target)
        if UNSCORED in (label, match):
            side, name = ("detector", source) if label == UNSCORED else ("dataset", target)
            raise InputError(
                f"class_map maps the detector's names to the dataset's, "
                f"but the {side} has no class {name!r}.\n{_format_classes(names, classes)}"
            )
        matches[label] = match
    return matches


def _format_classes(names: Sequence[str], classes: Sequence[str]) -> str:
    return f"The detector's classes: {', '.join(names)}.\nThe dataset's classes: {', '.join(classes)}."


def match_classes(
    names: Sequence[str], annotations: Annotations, labels: NDArray[np.int64], class_map: Mapping[str, str] | None
) -> NDArray[np.int64]:
    """Like `pair_classes`, but without `class_map`, raise if a ground-truth class in `labels` has no match."""
    classes = annotations.classes
    matches = pair_classes(names, annotations, class_map)
    missing = ", ".join(classes[index] for index in np.setdiff1d(labels, matches))
    if missing and not class_map:
        raise InputError(
            f"{annotations.origin} has objects of classes that the detector lacks: {missing}.\n"
            f"{_format_classes(names, classes)}\n"
            "Use a detector trained on them, or pass class_map={detector's name: dataset's name} "
            "(--class-map)."
        )
    if missing:
        logger.warning("These classes are not scored, because class_map maps no detector class to them: %s", missing)
    return matches


def find_labels(names: Sequence[str], classes: Iterable[str | int] | str) -> NDArray[np.int64]:
    """Return the sorted indices into `names` of `classes`, which are names or indices."""
    index, labels = NameIndex(names), set()
    classes = [classes] if isinstance(classes, str) else classes
    for class_id in classes:
        label = index.find(class_id) if isinstance(class_id, str) else UNSCORED
        if label == UNSCORED and str(class_id).isdecimal():
            label = int(class_id)
        if not 0 <= label < len(names):
            raise InputError(f"the detector has no class {class_id!r}; its classes are {', '.join(names)}")
        labels.add(label)
    if not labels:
        raise InputError("classes must contain at least one class, or be None for all")
    return np.array(sorted(labels), np.int64)


class NameIndex:
    """Looks up a name exactly, or else by a unique match that ignores case, separators and darknet's spellings."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        self._spelling_counts = Counter(map(_normalize_name, self._exact))
        self._normalized = {
            _normalize_name(name): index for name, index in self._exact.items() if not self.is_ambiguous(name)
        }

    def is_ambiguous(self, name: str) -> bool:
        """Return whether multiple indexed names have the same normalized form as `name`."""
        return self._spelling_counts[_normalize_name(name)] > 1

    def find(self, name: str, *, exact: bool = False) -> int:
        return self._exact.get(name, UNSCORED if exact else self._normalized.get(_normalize_name(name), UNSCORED))


def _normalize_name(name: str) -> str:
    normalized = re.sub(r"[\s_/-]", "", unicodedata.normalize("NFKC", name).casefold()) or name
    return _DARKNET_SPELLINGS.get(normalized, normalized)
