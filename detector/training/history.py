"""Writes the metrics of each epoch as a CSV table and as charts."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedframe.ops.io.files import write_atomically

# Each chart is drawn at twice its final size, for antialiasing.
_CHART_WIDTH = 1000
_CHART_HEIGHT = 680
_PLOT_LEFT = 100
_PLOT_TOP = 80
_PLOT_RIGHT = 960
_PLOT_BOTTOM = 580
_CURVE_COLORS = ("#0072b2", "#d55e00", "#009e73")
_TICK_COUNT = 5


class EpochMetrics(NamedTuple):
    """A row of metrics.csv: the mean losses of the epoch, and the validation AP of the averaged weights."""

    epoch: int
    box_loss: float
    objectness_loss: float
    class_loss: float
    ap: float
    ap50: float

    @property
    def loss(self) -> float:
        return self.box_loss + self.objectness_loss + self.class_loss


def find_best_epoch(history: Sequence[EpochMetrics]) -> EpochMetrics:
    """Return the epoch with the highest AP. Ties go to the latest epoch."""
    return max(reversed(history), key=lambda metrics: metrics.ap)


def write_metrics(path: Path, history: Sequence[EpochMetrics]) -> None:
    rows = [EpochMetrics._fields, *([f"{value:.6g}" for value in epoch] for epoch in history)]
    with write_atomically(path, sync=True) as file:
        file.write("".join(",".join(row) + "\n" for row in rows).encode())


def draw_curves(path: Path, history: Sequence[EpochMetrics], epoch_count: int) -> None:
    _, box, objectness, classes, ap, ap50 = zip(*history, strict=True)
    max_value = _TICK_COUNT * _round_tick_step(max(*box, *objectness, *classes) / _TICK_COUNT)
    losses = {"box": box, "objectness": objectness, "class": classes}
    image = Image.new("RGB", (2 * _CHART_WIDTH, _CHART_HEIGHT))
    image.paste(_draw_chart("Training loss", losses, epoch_count, max_value), (0, 0))
    image.paste(_draw_chart("Validation", {"AP50": ap50, "AP": ap}, epoch_count, 1), (_CHART_WIDTH, 0))
    with write_atomically(path, sync=True) as file:
        image.reduce(2).save(file, "PNG")


def _round_tick_step(minimum: float) -> float:
    """Return the smallest value that is 1, 2 or 5 times a power of 10 and at least `minimum`."""
    unit = 10.0 ** math.floor(math.log10(max(minimum, 1e-3)))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= minimum)


def _draw_chart(title: str, curves: Mapping[str, Sequence[float]], epoch_count: int, max_value: float) -> Image.Image:
    chart = Image.new("RGB", (_CHART_WIDTH, _CHART_HEIGHT), "white")
    canvas, font = ImageDraw.Draw(chart), ImageFont.load_default(26)

    def to_pixel(epoch: float, value: float) -> tuple[float, float]:
        x = _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * epoch / epoch_count
        return x, _PLOT_BOTTOM - (_PLOT_BOTTOM - _PLOT_TOP) * value / max_value

    for value in np.linspace(0, max_value, _TICK_COUNT + 1).tolist():
        canvas.line([to_pixel(0, value), to_pixel(epoch_count, value)], "gainsboro", 2)
        canvas.text((_PLOT_LEFT - 12, to_pixel(0, value)[1]), f"{value:g}", "dimgray", font, "rm")
    for epoch in range(0, epoch_count + 1, math.ceil(_round_tick_step(epoch_count / 10))):
        canvas.text((to_pixel(epoch, 0)[0], _PLOT_BOTTOM + 14), str(epoch), "dimgray", font, "mt")
    canvas.text(((_PLOT_LEFT + _PLOT_RIGHT) / 2, _PLOT_BOTTOM + 54), "epoch", "dimgray", font, "mt")
    canvas.text((_PLOT_LEFT, _PLOT_TOP - 24), title, "black", font, "ls")
    legend_left = _PLOT_LEFT + font.getlength(title) + 60
    for (name, values), color in zip(curves.items(), _CURVE_COLORS, strict=False):
        points = [to_pixel(*point) for point in enumerate(values, 1)]
        canvas.line(points, color, 4, "curve")
        canvas.circle(points[-1], 7, color)
        canvas.text((legend_left, _PLOT_TOP - 24), name, color, font, "ls")
        legend_left += font.getlength(name) + 36
    return chart
