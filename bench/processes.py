"""Runs a task in a new process, and reads that process's memory usage (Linux)."""

import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch


@dataclass(frozen=True)
class Limit:
    description: str
    value: float
    limit: float
    unit: str
    is_target_met: bool

    def get_cells(self) -> dict[str, str]:
        return {
            "measurement": self.description,
            "value": f"{self.value:.4g} {self.unit}",
            "target": f"under {self.limit:.4g}",
        }

    def __str__(self) -> str:
        return f"{self.description:<60} {self.value:8.2f} {self.unit}, target under {self.limit:.4g}"


def check_limit(description: str, value: float, limit: float, unit: str) -> Limit:
    return Limit(description, value, limit, unit, value < limit)


def run_in_new_process[Result](task: Callable[..., Result], *arguments: Any, **environment: str) -> Result:
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(task, *arguments).result()


def get_script_path(name: str) -> Path:
    """The path of a command in this Python environment."""
    return Path(sysconfig.get_path("scripts")) / name


def run_command(*command: object, **environment: str) -> str:
    """Return the standard output of `command`. Its standard error is printed only if it fails."""
    process = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr, file=sys.stderr)
    process.check_returncode()
    return process.stdout


def read_peak_mb() -> float:
    """Read /proc, because a child process inherits its parent's peak in `getrusage`."""
    return _read_status_mb("VmHWM")


def read_resident_mb() -> float:
    return _read_status_mb("VmRSS")


def _read_status_mb(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
