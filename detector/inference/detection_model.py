"""The interface through which `Detector` runs any model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, Protocol, get_args, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from feedframe.ops.errors import InputError
from feedframe.ops.rendering.cpu_renderer import Layout, require_renderable
from feedframe.ops.validation import Size, require_choice, require_integer, require_size

Fit = Literal["letterbox", "top-left", "stretch"]
Resampling = Literal["opencv", "pillow", "darknet"]
ChannelOrder = Literal["RGB", "BGR"]
InputDtype = Literal["float32", "float16", "uint8"]

_CHOICES = {"fit": Fit, "resampling": Resampling, "channel_order": ChannelOrder, "layout": Layout, "dtype": InputDtype}


@dataclass(frozen=True)
class InputSpec:
    """Describes the input of a model. Resizing, padding and normalization are rendered in one pass.

    A floating-point input is `(pixel - mean) / std`, with all three on the 0..1 scale. `std=1 / 255` gives 0..255.

    Attributes:
        size: The input's (height, width), or one integer for a square. With None, the model receives a list of
            unmodified RGB uint8 HWC images, and only `batch_size` can be set.
        fit: "letterbox" keeps the aspect ratio and centers the image, "top-left" keeps it and pads the right and bottom
            edges, and "stretch" does not keep it.
        resampling: The bilinear filter to reproduce: "opencv", "pillow" (antialiased) or "darknet" (aligned corners).
        fill: The gray level of the padding, on the 0..1 scale.
        channel_order: "RGB" or "BGR".
        mean: One number, or three in `channel_order`.
        std: One number, or three in `channel_order`.
        layout: "NCHW" or "NHWC".
        dtype: "float32", "float16" or "uint8".
        batch_size: The maximum number of images per `predict_batch` call, unless a call overrides it.

    Raises:
        InputError: If an argument is invalid.

    Example:
        >>> InputSpec(416, "top-left", channel_order="BGR", std=1 / 255)
    """

    size: Size | None
    fit: Fit = "letterbox"
    _: KW_ONLY
    resampling: Resampling = "opencv"
    fill: float = 114 / 255
    channel_order: ChannelOrder = "RGB"
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    layout: Layout = "NCHW"
    dtype: InputDtype = "float32"
    batch_size: int = 1

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), get_args(choices))
        require_integer("batch_size", self.batch_size)
        if not 0 <= self.fill <= 1:
            raise InputError(f"fill is on the 0..1 scale, but is {self.fill!r}; divide it by 255")
        for name in ("mean", "std"):
            if (values := np.asarray(getattr(self, name), np.float64)).shape not in ((), (3,)):
                raise InputError(f"{name} must be one number or three, but is {getattr(self, name)!r}")
            object.__setattr__(self, name, tuple(values.tolist()) if values.ndim else float(values))
        if not (np.less_equal(self.mean, 1) & np.greater(self.std, 0)).all():
            raise InputError(f"mean must be on the 0..1 scale and std above 0, but they are {self.mean} and {self.std}")
        if self.dtype == "uint8" and (self.mean, self.std) != (0, 1):
            raise InputError("mean and std need a floating-point dtype, but dtype is 'uint8'")
        if self.size is not None:
            object.__setattr__(self, "size", size := require_size("size", self.size))
            require_renderable(*size)
        elif any(getattr(self, name) != getattr(InputSpec, name) for name in (*_CHOICES, "fill", "mean", "std")):
            raise InputError("with size=None the images are not modified, so only batch_size can be set")


class Predictions(NamedTuple):
    """A model's candidate objects in one image, as arrays or tensors.

    Attributes:
        boxes: (n, 4): xyxy in the pixels of the model's input.
        scores: (n, classes), from 0 to 1, or (n,) if `labels` is set.
        labels: (n,) indices into the model's `names`, or None.
        needs_nms: Whether overlapping boxes of one class are duplicates that non-maximum suppression must remove.
    """

    boxes: ArrayLike
    scores: ArrayLike
    labels: ArrayLike | None = None
    needs_nms: bool = True


@runtime_checkable
class DetectionModel(Protocol):
    """What `Detector(model)` needs from a model. No base class is required.

    `Detector` reads and preprocesses the images, applies the threshold, NMS and limits, and maps the boxes back.
    """

    @property
    def names(self) -> Sequence[str]:
        """The class name of each label. Labels named "N/A" or "__background__" are omitted from the detector."""
        ...

    @property
    def input_spec(self) -> InputSpec:
        """The input that `predict_batch` receives."""
        ...

    def predict_batch(self, images: Any, threshold: float) -> Sequence[Predictions]:
        """Run the model. Several threads may call this at once.

        Args:
            images: A NumPy batch as `input_spec` describes.
            threshold: Candidates whose scores are all at most this value may be omitted, to save time.

        Returns:
            One `Predictions` per image.

        Example:
            >>> model.predict_batch(np.zeros((1, 3, 416, 416), np.float32), 0.5)
        """
        ...
