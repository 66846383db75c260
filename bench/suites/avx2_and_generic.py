"""YOLOv3-tiny heads with both implementations restricted to older instruction sets (x86)"""

import re
from collections.abc import Iterator

import torch

from bench.comparison import NO_TARGET, Baseline, Comparison
from bench.config import BenchmarkConfig
from bench.heads import BATCH_SIZE, compare_heads, create_torch_baseline
from bench.openvino_baseline import compile_model, convert, create_throughput_tasks
from bench.processes import run_in_new_process
from feedframe.ops.compiler.simd import LANES

IS_SLOW = True
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c", "ONEDNN_MAX_CPU_ISA": "AVX2"}
# SSE4.1 is the minimum for torch's convolutions, and has the 128-bit vectors of the generic target.
GENERIC = {
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_CPU_FEATURES": "",
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def run(config: BenchmarkConfig) -> Iterator[Comparison]:
    rows = {
        "avx2 default": (AVX2, _compare_avx2, "auto", 1.5),
        "avx2 fp32": (AVX2, _compare_avx2, "fp32", NO_TARGET),
        "generic": (GENERIC, _compare_generic, "auto", NO_TARGET),
    }
    for row, (environment, task, *arguments) in rows.items():
        if config.is_selected(row):
            yield from run_in_new_process(task, config, row, *arguments, **environment)


def _compare_avx2(config: BenchmarkConfig, row: str, precision: str, target: float) -> list[Comparison]:
    detector, images = (
        config.detector(precision),
        config.load_letterboxed_images(config.scale_count(16) * config.threads),
    )
    model = convert(detector.module)
    nodes = [
        node.get_rt_info() for node in compile_model(model, config.threads, 1, **F32).get_runtime_model().get_ops()
    ]
    # Only convolutions are checked. AVX-512 in another layer can only favor the baseline.
    convolutions = [node for node in nodes if node["layerType"].astype(str) == "Convolution"]
    kernels = " ".join({node["primitiveType"].astype(str) for node in convolutions})
    if LANES != 8 or "avx2" not in kernels or re.search("avx512|amx|f16", kernels):
        raise RuntimeError(
            f"not restricted to AVX2: Feedframe's vectors have {LANES} lanes, and OpenVINO runs {kernels}"
        )
    baseline = Baseline("OpenVINO on AVX2", target, create_throughput_tasks(model, images, config.threads, **F32))
    return compare_heads(detector, [baseline], images, batch=BATCH_SIZE, rounds=config.rounds, row=row)


def _compare_generic(config: BenchmarkConfig, row: str, precision: str, target: float) -> list[Comparison]:
    capability = torch.backends.cpu.get_cpu_capability()
    if LANES != 4 or capability.startswith("AVX"):
        raise RuntimeError(
            f"not restricted to 128 bits: Feedframe's vectors have {LANES} lanes, and torch uses {capability}"
        )
    torch.set_num_threads(config.threads)
    images = config.load_letterboxed_images(config.scale_count(4) * config.threads)
    baseline = create_torch_baseline(config.detector(backend="torch"), images, target)
    return compare_heads(
        config.detector(precision), [baseline], images, batch=BATCH_SIZE, rounds=config.rounds, row=row
    )
