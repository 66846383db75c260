"""YOLOv3-tiny's stages on one core: time per image, multiply-adds executed, and fraction of the peak rate"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.comparison import NO_TARGET, measure_seconds
from bench.config import BenchmarkConfig, Images
from bench.peak_throughput import measure_peak_rate
from feedframe.detector.backends.cpu_backend import CpuBackend
from feedframe.detector.backends.cpu_program import CpuProgram, ProgramStep
from feedframe.detector.backends.cpu_workspace import Workspace
from feedframe.detector.models.loader import load_model
from feedframe.detector.network.graph import Network
from feedframe.ops.compiler.simd import HAS_INT16_MULTIPLY_ADD
from feedframe.ops.convolution.amx import SPLIT_INT16
from feedframe.ops.convolution.task_scheduler import Schedule
from feedframe.ops.convolution.winograd import WinogradConvolution
from feedframe.ops.convolution.winograd_transforms import POINTS, POSITIONS, TILE
from feedframe.ops.numeric import ceil_divide

IS_SLOW = True
PASSES_PER_ROUND = 4


@dataclass(frozen=True)
class Stage:
    name: str
    ms: float
    multiply_adds: int = 0
    ms_at_peak: float = 0
    target: float = NO_TARGET
    is_target_met: bool = True

    def get_cells(self) -> dict[str, str]:
        has_products = self.multiply_adds > 0
        return {
            "stage": self.name,
            "ms": f"{self.ms:.3f}",
            "multiply-adds": f"{self.multiply_adds / 1e6:.1f} M" if has_products else "",
            "rate": f"{self.multiply_adds / self.ms / 1e6:.0f} G/s" if has_products else "",
            "of peak": f"{self.ms_at_peak / self.ms:.0%}" if has_products else "",
        }

    def __str__(self) -> str:
        return "{stage:<58} {ms:>7} ms {multiply-adds:>9} {rate:>8} {of peak:>5}".format_map(self.get_cells())


def run(config: BenchmarkConfig) -> Iterator[Stage]:
    model, images = load_model(config.weights), config.load_letterboxed_images(CpuBackend.batch_size)
    peak = functools.cache(measure_peak_rate)
    for precision, quantized in (("default", HAS_INT16_MULTIPLY_ADD), ("fp32", False)):
        if not config.is_selected(precision):
            continue
        program = CpuProgram(model.network, model.weights, quantized)
        loading, *times = _time_stages(program, images, PASSES_PER_ROUND * config.rounds).tolist()
        stages, peaks = [Stage("load the image", loading)], {}
        for step, ms in zip(program.steps, times, strict=True):
            if step.convolution:
                dtype, count = step.convolution.weights.dtype, _count_multiply_adds(model.network, step)
                peaks[_format_dtype(dtype)] = peak(dtype)
                stages.append(Stage(_describe_step(model.network, step), ms, count, 1000 * count / peak(dtype)))
            else:
                stages.append(Stage(_describe_step(model.network, step), ms))
        yield from stages
        rates = ", ".join(f"{dtype} {rate / 1e9:.0f} G/s" for dtype, rate in peaks.items())
        ms, count = sum(stage.ms for stage in stages), sum(stage.multiply_adds for stage in stages)
        yield Stage(f"all, {precision}; peak {rates}", ms, count, sum(stage.ms_at_peak for stage in stages))


def _time_stages(program: CpuProgram, images: Images, pass_count: int) -> NDArray[np.float64]:
    """Minimum ms per image, for loading and for each step. They run in order, so the cache state is realistic."""
    count = len(images)
    stages = Workspace(program, count).build_stages(images, 1)
    stage_indices, schedules = [position + 1 for position, _ in stages], [Schedule([tasks]) for _, tasks in stages]
    seconds = [
        np.bincount(stage_indices, [measure_seconds(schedule.run) for schedule in schedules])
        for _ in range(pass_count + 1)
    ]
    return np.asarray(1000 * np.min(seconds, axis=0) / count)


def _count_multiply_adds(network: Network, step: ProgramStep) -> int:
    """Count the matrix products, including padded channels and filters, but not the transforms."""
    convolution = step.convolution
    assert convolution is not None
    height, width = map(
        convolution.window.compute_output_length, network.get_output_shape(step.sources[0])[1:], (0, 1), strict=True
    )
    if not isinstance(convolution, WinogradConvolution):
        return convolution.weights.size * height * width
    # Along each axis, a tile has two more points than outputs.
    point_rows, point_columns = (side + (POINTS - TILE) * ceil_divide(side, TILE) for side in (height, width))
    return convolution.weights.size // POSITIONS * point_rows * point_columns


def _format_dtype(dtype: np.dtype[Any]) -> str:
    return "int16 by AMX" if dtype == SPLIT_INT16 else dtype.name


def _describe_step(network: Network, step: ProgramStep) -> str:
    channels, height, width = network.get_output_shape(step.sources[0])
    if not (convolution := step.convolution):
        return f"{step.target:2} {type(network.layers[step.target]).__name__} {height}x{width}, {channels}"
    is_pooled, kind = convolution.epilogue.is_pooled, type(convolution).__name__.removesuffix("Convolution")
    dtype_name = _format_dtype(convolution.weights.dtype)
    return (
        f"{step.target - is_pooled:2} {kind} {dtype_name}{' + pool' if is_pooled else ''} "
        f"{height}x{width}, {channels} to {len(convolution.epilogue.biases)}"
    )
