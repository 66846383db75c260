"""The detections of one image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.dataframe.values.column_values import as_numpy
from feedframe.detector.inference.input_conversion import ImageLike, convert_to_rgb_array
from feedframe.ops.errors import InputError
from feedframe.ops.image.visualization import draw_boxes
from feedframe.ops.runtime.lazy_imports import torch
from feedframe.ops.validation import require_choice, require_integer

Captions = Literal["auto", "all", "none"]

_MAX_REPR_ROWS = 20
_MAX_STROKE_PIXELS = 1000


@dataclass(frozen=True, eq=False)
class Detection:
    """One object of `Detections`.

    Attributes:
        box: float32 (4,): xyxy in the source image's pixels.
        score: Its score, from 0 to 1.
        label: The index into the detector's `names`.
        name: The class name.
    """

    box: NDArray[np.float32]
    score: float
    label: int
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects detected in one image, sorted by descending score. `len` returns their count.

    Iteration and an integer index give a `Detection`. A slice, a boolean mask or an index array gives `Detections`,
    in the order that it selects.

    Attributes:
        boxes: float32 (n, 4): xyxy in the source image's pixels, clipped to the image.
        scores: float32 (n,): objectness times class probability.
        labels: int64 (n,): indices into the detector's `names`.
        names: The class name of each object.
        image_size: The (height, width) of the source image.
    """

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    names: list[str]
    image_size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> Detections: ...
    def __getitem__(self, index: Any) -> Detection | Detections:
        rows = np.arange(len(self))[as_numpy(index)]
        if rows.ndim == 0:
            return Detection(self.boxes[rows], float(self.scores[rows]), int(self.labels[rows]), self.names[rows])
        if rows.ndim > 1:
            raise IndexError(f"index must be an integer, a slice, a mask or an index array, but is {index!r:.60}")
        names = [self.names[row] for row in rows.tolist()]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], names, self.image_size)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.boxes, self.scores.tolist(), self.labels.tolist(), self.names, strict=True)

    def filter(
        self,
        *,
        threshold: float | None = None,
        classes: Iterable[str | int] | str | int | None = None,
        min_area: float = 0,
        max_area: float = np.inf,
    ) -> Detections:
        """Select the objects that meet all conditions.

        Args:
            threshold: The score that an object must exceed.
            classes: The exact names or the labels of the classes to keep, or None for all.
            min_area: The minimum box area, in square pixels.
            max_area: The maximum box area.

        Returns:
            New `Detections`, in the same order.

        Example:
            >>> detections.filter(threshold=0.6, classes=["dog", "cat"], min_area=32 * 32)
        """
        areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1)
        is_selected = (min_area <= areas) & (areas <= max_area)
        if threshold is not None:
            is_selected &= self.scores > threshold
        if classes is not None:
            keys = (
                set(as_numpy(classes)) if isinstance(classes, Iterable) and not isinstance(classes, str) else {classes}
            )
            is_selected &= np.array([item.name in keys or item.label in keys for item in self], bool)
        return self[is_selected]

    def __repr__(self) -> str:
        rows = self.lines()
        if len(rows) > _MAX_REPR_ROWS:
            rows[_MAX_REPR_ROWS:] = [f"... and {len(rows) - _MAX_REPR_ROWS} more"]
        return "\n  ".join([f"Detections({len(self)})", *rows])

    def lines(self) -> list[str]:
        """Format one aligned line per object, with its class name, score and box."""
        width = max(map(len, self.names), default=0)
        return [
            f"{name:<{width}} {score:4.0%}  [{', '.join(f'{coordinate:.0f}' for coordinate in box)}]"
            for name, score, box in zip(self.names, self.scores, self.boxes, strict=True)
        ]

    def to_list(self) -> list[dict[str, Any]]:
        """Convert the detections to JSON-serializable values.

        Returns:
            One `{"name", "score", "box"}` dict per object. Scores are rounded to 5 decimals, and boxes to 2.

        Example:
            >>> json.dumps(detections.to_list())
        """
        return [
            {"name": name, "score": round(score, 5), "box": [round(coordinate, 2) for coordinate in box]}
            for name, score, box in zip(self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
        ]

    def to_torchmetrics(self) -> dict[str, torch.Tensor]:
        """Convert the detections to the prediction format of torchmetrics and torchvision.

        Returns:
            A dict with tensor copies of `boxes`, `scores` and `labels`.

        Example:
            >>> metric.update([detections.to_torchmetrics()], [target])
        """
        return {name: torch.tensor(getattr(self, name)) for name in ("boxes", "scores", "labels")}

    def draw(
        self,
        image: ImageLike,
        *,
        captions: Captions = "auto",
        scores: bool = True,
        line_width: int | None = None,
        font_size: int | None = None,
    ) -> Image.Image:
        """Draw the boxes with their class names and scores.

        Args:
            image: The source image, in any form that `Detector.detect` accepts. It is not modified.
            captions: "auto" omits a caption that would overlap another one or cover over a quarter of a box.
                "all" draws every caption, and "none" only the boxes.
            scores: Whether captions include the score.
            line_width: In pixels. By default, it scales with the image, and is thinner around a small box.
            font_size: In pixels. By default, it scales with the image, and is smaller if most boxes are small.

        Returns:
            A new PIL image.

        Raises:
            InputError: If `image` cannot be read, its size is not `image_size`, or an option is invalid.

        Example:
            >>> detections.draw("dog.jpg").save("predictions.jpg")
        """
        require_choice("captions", captions, get_args(Captions))
        for name, value in (("line_width", line_width), ("font_size", font_size)):
            if value is not None:
                require_integer(name, value, maximum=_MAX_STROKE_PIXELS)
        canvas = Image.fromarray(convert_to_rgb_array(image))
        if (size := (canvas.height, canvas.width)) != tuple(self.image_size):
            raise InputError(
                f"image has the (height, width) {size}, but the boxes refer to an image of {self.image_size}; "
                "pass the image in which they were detected"
            )
        texts = [f"{item.name} {item.score:.0%}" if scores else item.name for item in self]
        draw_boxes(
            canvas,
            self.boxes.tolist(),
            self.labels.tolist(),
            [""] * len(self) if captions == "none" else texts,
            line_width=line_width,
            font_size=font_size,
            allow_occlusion=captions == "all",
        )
        return canvas
