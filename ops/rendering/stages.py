"""The stages of rendering that only some recipes need. Each is compiled on first use, and called by its address."""

from enum import IntEnum

import numpy as np
from numba import int64

from feedframe.ops.compiler.deferred import FLOAT_POINTER, defer_subroutine, get_array_type, get_tuple_type
from feedframe.ops.rendering.color_kernels import COLOR_STEP, apply_color_steps
from feedframe.ops.rendering.copy_kernel import copy_layer
from feedframe.ops.rendering.layer import LayerGeometry
from feedframe.ops.rendering.output_kernel import BAND_WRITERS, OutputLayout
from feedframe.ops.rendering.warp import render_warped


class Stage(IntEnum):
    COPY = 0
    WARP = 1
    COLOR = 2
    WRITE = 3
    """The first of one stage for each `OutputDtype`."""


_LAYER, _MATRIX = get_tuple_type(LayerGeometry), get_array_type(np.float64, 2)
_STAGES = [
    defer_subroutine(copy_layer, _LAYER, int64, int64, int64),
    defer_subroutine(render_warped, _LAYER, _MATRIX, _MATRIX, int64, int64, FLOAT_POINTER, FLOAT_POINTER),
    defer_subroutine(
        apply_color_steps, get_array_type(COLOR_STEP, 1), FLOAT_POINTER, int64, int64, int64, FLOAT_POINTER
    ),
    *(
        defer_subroutine(write_band, FLOAT_POINTER, int64, get_tuple_type(OutputLayout), int64, FLOAT_POINTER)
        for write_band in BAND_WRITERS
    ),
]
call_copy, call_warp, call_color, call_write = (_STAGES[stage].call for stage in Stage)

STAGE_ADDRESSES = np.zeros(len(_STAGES), np.int64)
"""The address of each stage, or 0 before `compile_stage`."""


def compile_stage(index: int) -> None:
    STAGE_ADDRESSES[index] = _STAGES[index].compile()
