"""Runs each suite in a new process, so that one suite's heap and threads do not affect the next."""

import importlib
import logging
import multiprocessing
import sys
from contextlib import redirect_stdout
from typing import Any

import torch

from bench.config import BenchmarkConfig
from bench.processes import run_in_new_process
from bench.rates import report_missing_package
from bench.tables import find_lowest_ratios, format_line


def run_suite(name: str, module: str, config: BenchmarkConfig, to_stderr: bool) -> list[Any]:
    """Print each result as soon as it is measured."""
    return run_in_new_process(_run_suite_module, name, module, config, to_stderr)


def _run_suite_module(name: str, module: str, config: BenchmarkConfig, to_stderr: bool) -> list[Any]:
    # Forked DataLoader workers start fastest and share the most memory.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    logging.getLogger("feedframe").setLevel(logging.ERROR)  # Every round would repeat the same warnings.
    torch.set_num_threads(config.threads)
    suite, stream = importlib.import_module(module), sys.stderr if to_stderr else sys.stdout
    print(f"\n{name}  {suite.__doc__}", file=stream, flush=True)
    results = []
    with redirect_stdout(sys.stderr):  # Baselines print their progress.
        for result in report_missing_package(name, lambda: suite.run(config)):
            print(format_line(result), file=stream, flush=True)
            results.append(result)
    if not results:
        print("  No row ran.", file=stream)
    if lowest_results := find_lowest_ratios(results):
        print("\n  Lowest against their targets:", *map(format_line, lowest_results), sep="\n", file=stream, flush=True)
    return results
