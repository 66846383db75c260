"""Times implementations alternately, so that a change in system load affects all of them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Thread pools spin for a while after their last task, which would slow the next implementation.
_SETTLE_SECONDS = 0.25
NO_TARGET = 0
"""The target of a ratio that is only reported."""
_TRIAL_ROUND_COUNT = 2
"""After this many rounds, only each baseline's fastest settings are timed."""


@dataclass(frozen=True)
class Baseline[Output]:
    name: str
    target: float
    """How many times faster Feedframe should be."""
    settings: Mapping[str, Callable[[], Output]]
    """The task under each configuration that may be the baseline's fastest."""


@dataclass(frozen=True)
class Comparison:
    candidate: str
    baseline: str
    baseline_settings: str
    candidate_ms: float
    """Per `unit`."""
    baseline_ms: float
    ratio: float
    target: float
    is_target_met: bool
    candidate_output: str
    baseline_output: str
    unit: str
    row: str = ""
    """The name of the case in a suite with several. If set, the result prints on one line."""

    def get_cells(self) -> dict[str, str]:
        outputs_agree = self.candidate_output == self.baseline_output
        return {
            "case": self.row or self.candidate,
            "Feedframe": f"{format_duration(self.candidate_ms)}/{self.unit}",
            "baseline": f"{self.baseline} ({self.baseline_settings})" if self.baseline else self.baseline_settings,
            "baseline time": format_duration(self.baseline_ms),
            "ratio": f"{self.ratio:.2f}x",
            "target": f"{self.target:g}x" if self.target else "none",
            "outputs": f"both {self.candidate_output}"
            if outputs_agree
            else f"{self.candidate_output}; {self.baseline_output}",
        }

    def __str__(self) -> str:
        if self.row:
            line = (
                "{case:<41} {ratio:>8} (target {target:>4}) {Feedframe:>15} {baseline time:>9} {baseline} [{outputs}]"
            )
            return line.format_map(self.get_cells())
        summaries = [
            (self.candidate, self.candidate_ms, self.candidate_output),
            (f"{self.baseline} ({self.baseline_settings})", self.baseline_ms, self.baseline_output),
        ]
        unit = self.unit
        lines = [
            f"{label:<44} {milliseconds:7.3g} ms/{unit} {1000 / milliseconds:7.0f} {unit}s/s   {note}"
            for label, milliseconds, note in summaries
        ]
        return "\n  ".join([*lines, f"  {self.ratio:.2f}x, target {self.target:g}x"])


def format_duration(milliseconds: float) -> str:
    for size, unit in ((1000, "s"), (1, "ms"), (0.001, "µs")):
        if milliseconds >= 0.9995 * size:
            return f"{milliseconds / size:.3g} {unit}"
    return f"{milliseconds * 1e6:.3g} ns"


def run_comparison[Output](
    candidate: Callable[[], Output],
    baselines: Sequence[Baseline[Output]],
    *,
    item_count: int,
    rounds: int,
    describe_output: Callable[[Output], str],
    name: str = "Feedframe",
    unit: str = "image",
    row: str = "",
    settle_seconds: float = _SETTLE_SECONDS,
    min_seconds: float = 0,
) -> list[Comparison]:
    """Compare the minimum times. `describe_output` summarizes each output, to show that the work is equal.

    Within a round, a task is repeated until `min_seconds` have passed.
    """
    tasks = [candidate, *(task for baseline in baselines for task in baseline.settings.values())]
    outputs = {task: describe_output(task()) for task in tasks}  # This also warms them up.
    milliseconds = dict.fromkeys(tasks, math.inf)
    for index in range(rounds):
        if index == _TRIAL_ROUND_COUNT:
            tasks = [
                candidate,
                *(min(baseline.settings.values(), key=milliseconds.__getitem__) for baseline in baselines),
            ]
        for task in tasks:
            milliseconds[task] = min(
                milliseconds[task], 1000 * measure_seconds(task, settle_seconds, min_seconds) / item_count
            )

    comparisons = []
    for baseline in baselines:
        settings, fastest_task = min(baseline.settings.items(), key=lambda entry: milliseconds[entry[1]])
        ratio = milliseconds[fastest_task] / milliseconds[candidate]
        comparisons.append(
            Comparison(
                candidate=name,
                baseline=baseline.name,
                baseline_settings=settings,
                candidate_ms=milliseconds[candidate],
                baseline_ms=milliseconds[fastest_task],
                ratio=ratio,
                target=baseline.target,
                is_target_met=ratio >= baseline.target,
                candidate_output=outputs[candidate],
                baseline_output=outputs[fastest_task],
                unit=unit,
                row=row,
            )
        )
    return comparisons


def measure_seconds(task: Callable[[], object], settle_seconds: float = 0, min_seconds: float = 0) -> float:
    """The mean time of a call."""
    time.sleep(settle_seconds)
    call_count, start = 0, time.perf_counter()
    while True:
        task()
        call_count += 1
        if (seconds := time.perf_counter() - start) >= min_seconds:
            return seconds / call_count
