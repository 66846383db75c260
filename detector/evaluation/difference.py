"""`Difference`, one metric of two detectors with a confidence interval."""

from typing import NamedTuple


class Difference(NamedTuple):
    """One metric of the detectors A and B, on the 0..1 scale.

    Attributes:
        a: The metric of A.
        b: The metric of B.
        difference: `b - a`, which is positive if B is better.
        low: The lower bound of the difference's confidence interval, or None if too few images have its objects.
        high: The upper bound, or None like `low`.
        images: The number of images that have an object which counts toward this metric.
    """

    a: float
    b: float
    difference: float
    low: float | None
    high: float | None
    images: int

    @property
    def is_significant(self) -> bool:
        """Whether there is an interval, and it excludes 0."""
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def format_cells(metric: Difference) -> list[str]:
    """Format the columns A, B, difference, interval and image count."""
    interval = "-" if metric.low is None else f"[{metric.low:+z.4f}, {metric.high:+z.4f}]"
    return [f"{metric.a:.4f}", f"{metric.b:.4f}", f"{metric.difference:+z.4f}", interval, f"{metric.images:,}"]
