"""Reruns the kernel tests for other CPU targets, and with every memory access checked."""

import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from feedframe.ops.compiler.simd import LANES

KERNEL_TESTS = [
    "tests/ops/convolution/test_convolution.py",
    "tests/ops/rendering",
    "tests/detector/backends/test_random_networks.py::test_inverted_residual_block_matches_torch",
]
INTEGRATION_TESTS = [
    "tests/detector/backends/test_cpu_backend.py::test_heads_match_torch",
    "tests/detector/backends/test_random_networks.py::test_random_network_matches_torch",
    "tests/dataframe/steps/test_annotation_transforms.py",
    "tests/dataframe/steps/test_instance_masks.py::test_polygons_match_transformed_arrays",
    "tests/dataframe/steps/test_tensors.py",
    "tests/ops/geometry/test_nms.py",
]
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="guard pages need Linux system calls")


def run_python(*arguments, **environment):
    options = {"env": os.environ | environment, "cwd": Path(__file__).resolve().parents[3]}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def create_rerun_case(name, mark, arguments, **environment):
    return pytest.param(arguments, environment, marks=mark, id=name)


GUARD_ARGUMENTS = ["-p", "tests.support.guarded_memory", *KERNEL_TESTS, *INTEGRATION_TESTS]
requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
requires_avx512 = pytest.mark.skipif(LANES != 16, reason="without AVX-512, the main run covers AVX2 or cannot run it")
RERUN_CASES = [
    create_rerun_case(
        "guard before, bounds checked", requires_linux, GUARD_ARGUMENTS, GUARD="before", NUMBA_BOUNDSCHECK="1"
    ),
    create_rerun_case("guard after", requires_linux, GUARD_ARGUMENTS, GUARD="after"),
    create_rerun_case(
        "avx2", requires_avx512, KERNEL_TESTS, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c"
    ),
    create_rerun_case("generic", requires_x86, KERNEL_TESTS, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=""),
]


@pytest.mark.parametrize(("arguments", "environment"), RERUN_CASES)
def test_kernel_tests_pass_in_other_builds(arguments, environment):
    result = run_python("-m", "pytest", "-q", "-x", *arguments, OMP_NUM_THREADS="1", **environment)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


@requires_linux
@pytest.mark.parametrize(("side", "offset"), [("before", "-1"), ("after", "1")])
def test_guard_page_detects_off_by_one_vector_load(side, offset):
    program = f"""
import numba, numpy as np, tests.support.guarded_memory
from feedframe.ops.compiler.pointers import get_pointer, load
from feedframe.ops.compiler.simd import LANES, sum_lanes
total = numba.njit(lambda array, offset: sum_lanes(load(get_pointer(array) + offset)))
print(total(np.ones(LANES, np.float32), 0) == LANES, flush=True)
total(np.ones(LANES, np.float32), {offset})
"""
    result = run_python("-c", program, GUARD=side)
    assert (result.stdout, result.returncode) == ("True\n", -signal.SIGSEGV)
