"""Describes the hardware and libraries that a result was measured on."""

import platform
from importlib.metadata import distributions
from pathlib import Path

import llvmlite.binding as llvm

_FEATURES = ("avx2", "avx512f", "avxvnni", "avx512vnni", "avx512bf16", "amx-bf16", "neon", "sve")
_LIBRARIES = (
    *("albumentations", "feedframe", "hotcoco", "nncf", "numba", "opencv-python-headless", "openvino"),
    *("onnxruntime", "pycocotools", "sahi", "timm", "torch", "torchvision"),
    *("ultralytics", "ultralytics-opencv-headless"),
)


def describe_machine(threads: int) -> dict[str, str | int]:
    features = llvm.get_host_cpu_features()
    versions = {package.name: package.version for package in distributions()}
    return {
        "processor": f"{_read_processor_name()} ({llvm.get_host_cpu_name()})",
        "features": " ".join(name for name in _FEATURES if features.get(name)),
        "threads": threads,
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {versions[name]}" for name in _LIBRARIES if name in versions),
    }


def _read_processor_name() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
