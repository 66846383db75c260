"""Compiles the kernel without a GPU, in a process where Triton's interpreter is disabled.

Each argument is `capability,output type,channel count`. Each output line is the target of the resulting PTX.
"""

import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from feedframe.ops.gpu_rendering.gpu_renderer import COMPILE_OPTIONS, TILE_PIXELS
from feedframe.ops.gpu_rendering.triton_kernel import render_tiles


def compile_kernel(capability, output_type, channel_count):
    constants = {"CHANNEL_COUNT": int(channel_count), "TILE_PIXELS": TILE_PIXELS}
    signature = {name: "constexpr" if name in constants else "i32" for name in render_tiles.arg_names}
    source = ASTSource(render_tiles, signature | {"buffer": "*u8", "output": f"*{output_type}"}, constants)
    return triton.compile(source, GPUTarget("cuda", int(capability), 32), COMPILE_OPTIONS)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compiled = compile_kernel(*argument.split(","))
        assert compiled.asm["cubin"]
        print(re.search(r"\.target (sm_\d+)", compiled.asm["ptx"])[1])
