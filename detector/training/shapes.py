"""Generates a labeled dataset of shapes in the YOLO format."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from feedframe.ops.io.files import StrPath, write_atomically

CLASSES = ("circle", "square", "triangle")
_IMAGE_SIDE = 256
_MIN_SHAPE_SIDE = 48
_MAX_SHAPE_SIDE = 100
_PLACEMENT_ATTEMPT_COUNT = 6
"""The number of squares sampled per image. Those that overlap an earlier one are discarded."""


def paint_dataset(folder: StrPath, counts: dict[str, int], seed: int = 0) -> None:
    """Generate a synthetic detection dataset of circles, squares and triangles in the YOLO format.

    `data.yaml` is written last, so its presence means that the dataset is complete.

    Args:
        folder: The output directory.
        counts: The number of images of each split, by split name.
        seed: The random seed.

    Example:
        >>> paint_dataset(Path("shapes"), {"train": 64, "val": 16})
    """
    folder = Path(folder)
    for split_index, (split, image_count) in enumerate(counts.items()):
        image_directory, label_directory = folder / split / "images", folder / split / "labels"
        for index in range(image_count):
            image, label_lines = _generate_image(np.random.default_rng([seed, split_index, index]))
            with write_atomically(image_directory / f"{index:04}.jpg") as file:
                image.save(file, "JPEG", quality=90)
            with write_atomically(label_directory / f"{index:04}.txt") as file:
                file.write("".join(label_lines).encode())
    lines = [*(f"{split}: {split}/images" for split in counts), f"names: [{', '.join(CLASSES)}]", ""]
    with write_atomically(folder / "data.yaml") as file:
        file.write("\n".join(lines).encode())


def _generate_image(rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """Return an image of bright shapes on a dark background, and the lines of its label file."""
    background = Image.fromarray(rng.integers(10, 90, (4, 4, 3), np.uint8))
    image = background.resize((_IMAGE_SIDE, _IMAGE_SIDE), Image.Resampling.BICUBIC)
    canvas, label_lines = ImageDraw.Draw(image), []
    for left, top, side in _sample_squares(rng):
        label = int(rng.integers(len(CLASSES)))
        right, bottom = left + side - 1, top + side - 1
        color = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(*rng.uniform((0, 0.3, 0.8), (1, 0.8, 1))))
        if CLASSES[label] == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], color)
        else:
            draw = canvas.ellipse if CLASSES[label] == "circle" else canvas.rectangle
            draw((left, top, right, bottom), color)
        normalized_box = np.array([left + side / 2, top + side / 2, side, side]) / _IMAGE_SIDE
        label_lines.append(f"{label} {' '.join(map(str, normalized_box))}\n")
    return image, label_lines


def _sample_squares(rng: np.random.Generator) -> list[tuple[int, int, int]]:
    """Return the (left, top, side) of random disjoint squares."""
    squares: list[tuple[int, int, int]] = []
    for side in rng.integers(_MIN_SHAPE_SIDE, _MAX_SHAPE_SIDE, _PLACEMENT_ATTEMPT_COUNT).tolist():
        left, top = rng.integers(0, _IMAGE_SIDE - side, 2).tolist()
        if not any(-side <= left - x <= other_side and -side <= top - y <= other_side for x, y, other_side in squares):
            squares.append((left, top, side))
    return squares
