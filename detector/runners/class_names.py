"""Assigns class names to the labels of a model that is not a darknet network."""

from collections.abc import Sequence

from feedframe.detector.formats.limits import MAX_CLASSES
from feedframe.detector.inference.runner import PLACEHOLDER_NAMES, UNUSED_NAME
from feedframe.detector.models.coco_names import COCO_CATEGORY_IDS, COCO_CATEGORY_NAMES
from feedframe.ops.errors import InputError

COCO_ID_COUNT = COCO_CATEGORY_IDS[-1] + 1


def create_default_names(model_name: str, label_count: int, *, may_use_category_ids: bool = False) -> list[str]:
    """Return COCO's names if the model has as many labels as COCO has classes or ids, and otherwise numbers."""
    if not 0 < label_count <= MAX_CLASSES:
        raise InputError(f"{model_name} has {label_count:,} classes, but must have 1 to {MAX_CLASSES:,}")
    if may_use_category_ids and label_count == COCO_ID_COUNT:
        name_by_id = dict(zip(COCO_CATEGORY_IDS, COCO_CATEGORY_NAMES, strict=True))
        return [name_by_id.get(label, UNUSED_NAME) for label in range(label_count)]
    if not may_use_category_ids and label_count == len(COCO_CATEGORY_NAMES):
        return list(COCO_CATEGORY_NAMES)
    return list(map(str, range(label_count)))


def resolve_names(model_name: str, names: Sequence[str] | None, default_names: Sequence[str] | None) -> Sequence[str]:
    """Return one name per label. `names` may omit the placeholders of `default_names`, which is None if unknown."""
    if default_names is None:
        if not names:
            raise InputError(f"{model_name} does not record its classes; pass names= (--names), one name per label")
        return names
    if names is None or len(names) == len(default_names):
        return names or default_names
    class_count = sum(name not in PLACEHOLDER_NAMES for name in default_names)
    if len(names) != class_count:
        advice = f"; name each unused label {UNUSED_NAME!r}" if len(names) < class_count else ""
        raise InputError(f"{model_name} has {class_count} classes, but there are {len(names)} class names{advice}")
    remaining_names = iter(names)
    return [name if name in PLACEHOLDER_NAMES else next(remaining_names) for name in default_names]
