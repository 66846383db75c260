"""The values of a column that has several images in each row."""

from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from feedframe.ops.image.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Views:
    """One recipe per view, each with an image for every row."""

    recipes: tuple[Recipe, ...]

    def __len__(self) -> int:
        return len(self.recipes[0])

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)(tuple(recipe.take(rows) for recipe in self.recipes))

    @property
    def retains_decoded_pixels(self) -> bool:
        return any(recipe.retains_decoded_pixels for recipe in self.recipes)

    def to_pixels(self) -> list[Any]:
        """Render a list of HWC arrays for each row."""
        return list(map(list, zip(*(recipe.to_pixels() for recipe in self.recipes), strict=True)))
