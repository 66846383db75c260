"""The duration of commands, including process startup"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.comparison import Baseline, measure_seconds, run_comparison
from bench.config import BenchmarkConfig
from bench.processes import Limit, check_limit, get_script_path, run_command

HELP_SECONDS = 0.2
BEYOND_TORCH_SECONDS = 1.5
FIRST_RUN_SECONDS = 20


def run(config: BenchmarkConfig) -> Iterator[Limit]:
    feedframe = partial(run_command, get_script_path("feedframe"))
    if config.is_selected(row := "feedframe --help"):
        seconds = min(measure_seconds(partial(feedframe, "--help")) for _ in range(config.rounds + 1))
        yield check_limit(row, seconds, HELP_SECONDS, "s")
    with tempfile.TemporaryDirectory() as directory:
        image, drawing_path = config.data / "darknet-photos" / "dog.jpg", Path(directory) / "drawn.jpg"

        def run_detect_command(**environment: str) -> str:
            drawing_path.unlink(missing_ok=True)
            output = feedframe("detect", image, "-m", config.weights, "-d", "cpu", "-o", drawing_path, **environment)
            if "bicycle" not in output or not drawing_path.exists():
                raise RuntimeError(f"feedframe detect did not find and draw the bicycle: {output}")
            return output

        if config.is_selected(row := "detect, cached"):
            torch = Baseline("torch", 1, {"import": partial(run_command, sys.executable, "-c", "import torch")})
            [times] = run_comparison(
                run_detect_command, [torch], item_count=1, rounds=config.rounds, describe_output=str, settle_seconds=0
            )
            description = f"{row}, beyond importing torch ({times.baseline_ms / 1000:.2f} s)"
            yield check_limit(description, (times.candidate_ms - times.baseline_ms) / 1000, BEYOND_TORCH_SECONDS, "s")
        if config.is_selected(row := "detect, first run, in all"):
            seconds = measure_seconds(partial(run_detect_command, FEEDFRAME_CACHE=str(Path(directory) / "cache")))
            yield check_limit(row, seconds, FIRST_RUN_SECONDS, "s")
