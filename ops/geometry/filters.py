"""The resampling filters that a geometric transform can request."""

from enum import IntEnum


class Filter(IntEnum):
    COPY = 0
    """No resampling: output pixels align with source pixels."""
    LABEL = 1
    """Nearest neighbor for masks. Consecutive transforms are fused, which only improves accuracy."""
    NEAREST = 2
    LINEAR = 3
    CUBIC = 4
    """Keys' cubic with a = -0.75 and repeated edges, as in OpenCV and ccv."""
    GAUSSIAN = 5
    """A Gaussian blur with a radius of three sigmas and reflected edges."""
    AREA = 6
    ANTIALIASED_LINEAR = 7
    """Antialiased filters widen their support when downscaling, as in Pillow."""
    ANTIALIASED_CUBIC = 8
