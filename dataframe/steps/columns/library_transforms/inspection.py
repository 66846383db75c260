"""Recognizes a library transform, and classifies the transforms that it consists of."""

import sys
from enum import Enum, auto
from typing import Any, Literal

Library = Literal["torchvision", "albumentations"]

_V2 = "torchvision.transforms.v2"
_CONTAINER_TYPES = {
    _V2: ("Compose", "RandomApply", "RandomChoice", "RandomOrder"),
    "torchvision.transforms": ("Compose", "RandomApply", "RandomChoice", "RandomOrder"),
    "albumentations": ("BaseCompose",),
}
_CONVERSIONS = frozenset(
    {"ConvertImageDtype", "Identity", "NoOp", "Normalize", "PILToTensor", "ToDtype", "ToImage", "ToPILImage"}
    | {"ToPureTensor", "ToTensor", "ToTensorV2"}
)
_PHOTOMETRIC = _CONVERSIONS | {"GaussianBlur", "GaussianNoise", "JPEG", "LinearTransformation", "RandomErasing"}
_DETERMINISTIC = _CONVERSIONS.union(
    ["CenterCrop", "Compose", "Grayscale", "Pad", "RGB", "Resize", "Sequential", "ToFloat", "ToGray"]
)
_GEOMETRIC_MODULES = (
    *(f"{_V2}.{name}" for name in ("_auto_augment", "_geometry")),
    *(f"albumentations.augmentations.{name}." for name in ("crops", "dropout", "geometric")),
)


class Effect(Enum):
    PHOTOMETRIC = auto()
    """It leaves annotations valid."""
    GEOMETRIC = auto()
    """It transforms the annotations that it receives."""
    UNKNOWN = auto()


def _is_instance(value: Any, module_name: str, *type_names: str) -> bool:
    """No instance can exist if the module is not imported."""
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, name, ())) for name in type_names)


def _get_library_name(transform: Any) -> str | None:
    """Return the class name of `transform`, or None if the user defined the class."""
    is_defined_by_library = type(transform).__module__.startswith(("albumentations.", "torch.", "torchvision."))
    return type(transform).__name__ if is_defined_by_library else None


def _get_children(transform: Any) -> list[Any] | None:
    if _is_instance(transform, "torch.nn", "Sequential"):
        return list(transform)
    is_container = any(_is_instance(transform, module, *names) for module, names in _CONTAINER_TYPES.items())
    return list(transform.transforms) if is_container else None


def collect_leaves(transform: Any) -> list[Any]:
    """Return the transforms in `transform` that are not containers, in order."""
    children = _get_children(transform)
    return [transform] if children is None else [leaf for child in children for leaf in collect_leaves(child)]


def find_library(function: Any) -> Library | None:
    if _is_instance(function, "albumentations", "BasicTransform", "BaseCompose"):
        return "albumentations"
    has_v2_transform = any(_is_instance(part, _V2, "Transform") for part in (function, *collect_leaves(function)))
    return "torchvision" if has_v2_transform else None


def get_effect(leaf: Any) -> Effect:
    name, module = _get_library_name(leaf), type(leaf).__module__
    if name in _PHOTOMETRIC or module == f"{_V2}._color" or _is_instance(leaf, "albumentations", "ImageOnlyTransform"):
        return Effect.PHOTOMETRIC
    is_geometric = module.startswith(_GEOMETRIC_MODULES) or name in ("ClampBoundingBoxes", "SanitizeBoundingBoxes")
    return Effect.GEOMETRIC if is_geometric else Effect.UNKNOWN


def is_deterministic(transform: Any) -> bool:
    """Whether `transform` is known to draw no random values, so that `cache` may store its result."""
    has_random_argument = getattr(transform, "p", 1) != 1 or getattr(transform, "pad_position", None) == "random"
    if has_random_argument or _get_library_name(transform) not in _DETERMINISTIC:
        return False
    return all(map(is_deterministic, _get_children(transform) or ()))


def expects_pillow_image(transform: Any) -> bool:
    """torchvision's `ToTensor` does not convert a tensor to floats."""
    return any(_is_instance(leaf, _V2, "ToTensor") for leaf in collect_leaves(transform))
