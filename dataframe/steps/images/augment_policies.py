"""The operations that `rand_augment` and `trivial_augment` select from, and how a magnitude sets their arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedframe.ops.geometry.transforms import Sizes
from feedframe.ops.image.color_steps import Floats

PolicyName = Literal["torchvision", "timm-inc0", "timm-inc1"]
ArgumentFunction = Callable[[Floats], ArrayLike]
"""Maps amounts from -1 to 1, a magnitude with a random sign, to the arguments of one operation."""


class OperationChoice(NamedTuple):
    """One operation for each image."""

    names: NDArray[np.str_]
    arguments: Floats
    """A slope, shift, angle in degrees, factor, bit count, threshold on the 0..1 scale or number of levels."""

    def get_arguments(self, name: str) -> Floats:
        """Return 0 for the images with another operation."""
        return np.where(self.names == name, self.arguments, 0)


@dataclass(frozen=True)
class Policy:
    operations: Mapping[str, ArgumentFunction]
    """The order determines which operation a random value selects."""
    compute_shifts: Callable[[Floats, Sizes], Floats]
    """Converts the (x, y) arguments of the translations to pixels, for images of (width, height)."""
    max_magnitude: int = 30
    operation_p: float = 1.0

    def create_choice(self, uniform: Floats, amounts: Floats, is_applied: NDArray[np.bool_]) -> OperationChoice:
        indices, arguments = (uniform * len(self.operations)).astype(np.int64), np.zeros(len(amounts))
        for index, compute_arguments in enumerate(self.operations.values()):
            np.copyto(arguments, compute_arguments(amounts), where=indices == index)
        return OperationChoice(np.where(is_applied, np.array(list(self.operations))[indices], "identity"), arguments)


def _ignore_amounts(amounts: Floats) -> float:
    return 0


def _create_torchvision_operations(
    max_slope: float, translate: ArgumentFunction, max_degrees: float, max_deviation: float, max_dropped_bits: int
) -> dict[str, ArgumentFunction]:
    def compute_factors(amounts: Floats) -> Floats:
        return 1 + max_deviation * amounts

    return {
        "identity": _ignore_amounts,
        **dict.fromkeys(["shear_x", "shear_y"], lambda amounts: max_slope * amounts),
        **dict.fromkeys(["translate_x", "translate_y"], translate),
        "rotate": lambda amounts: max_degrees * amounts,
        **dict.fromkeys(["brightness", "color", "contrast"], compute_factors),
        "posterize": lambda amounts: 8 - np.rint(max_dropped_bits * np.abs(amounts)),
        "solarize": lambda amounts: 1 - np.abs(amounts),
        "sharpness": compute_factors,
        **dict.fromkeys(["autocontrast", "equalize"], _ignore_amounts),
    }


def _create_timm_policy(enhance: ArgumentFunction, posterize: ArgumentFunction, solarize: ArgumentFunction) -> Policy:
    operations: dict[str, ArgumentFunction] = {
        **dict.fromkeys(["shear_x", "shear_y"], lambda amounts: 0.3 * amounts),
        **dict.fromkeys(["translate_x", "translate_y"], lambda amounts: -0.45 * amounts),
        "rotate": lambda amounts: 30 * amounts,
        **dict.fromkeys(["brightness", "color", "contrast", "sharpness"], enhance),
        "posterize": posterize,
        "solarize": solarize,
        "solarize_add": lambda amounts: np.floor(110 * np.abs(amounts)),
        **dict.fromkeys(["autocontrast", "equalize", "invert"], _ignore_amounts),
    }
    return Policy(operations, np.multiply, max_magnitude=10, operation_p=0.5)


RAND_AUGMENT_POLICIES = {
    "torchvision": Policy(
        _create_torchvision_operations(0.3, lambda amounts: amounts * 150 / 331, 30, 0.9, 4),
        lambda fractions, extents: np.trunc(fractions * extents),
    ),
    "timm-inc0": _create_timm_policy(
        enhance=lambda amounts: 0.1 + 1.8 * np.abs(amounts),
        posterize=lambda amounts: np.floor(4 * np.abs(amounts)),
        solarize=lambda amounts: np.floor(256 * np.abs(amounts)) / 255,
    ),
    "timm-inc1": _create_timm_policy(
        enhance=lambda amounts: 1 + 0.9 * amounts,
        posterize=lambda amounts: 4 - np.floor(4 * np.abs(amounts)),
        solarize=lambda amounts: (256 - np.floor(256 * np.abs(amounts))) / 255,
    ),
}
TRIVIAL_AUGMENT_POLICY = Policy(
    _create_torchvision_operations(0.99, lambda amounts: 32 * amounts, 135, 0.99, 6),
    lambda shifts, _: np.trunc(shifts),
)
