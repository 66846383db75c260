"""Results that are a rate or a speedup instead of a comparison with a baseline, and rows that could not run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from bench.comparison import NO_TARGET, measure_seconds


@dataclass
class Rate:
    row: str
    value: float
    target: float = NO_TARGET
    """The minimum `value`."""
    unit: str = "images/s"
    output: str = ""
    is_target_met: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_target_met = self.value >= self.target

    def get_cells(self) -> dict[str, str]:
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.2f}"
        target = f"{self.target:,g}" if self.target else "none"
        return {"case": self.row, "value": f"{value} {self.unit}", "target": target, "output": self.output}

    def __str__(self) -> str:
        return "{case:<52} {value:>18} (target {target}) [{output}]".format_map(self.get_cells())


@dataclass(frozen=True)
class NotRun:
    row: str
    reason: str
    target: float = NO_TARGET

    def __str__(self) -> str:
        return f"{self.row}: not run ({self.reason})"


def measure_rate(row: str, task: Callable[[], str], item_count: int, rounds: int) -> Rate:
    """Return the rate of the fastest round. `task` describes its output, and its first call is a warm-up."""
    output = task()
    return Rate(row, item_count / min(measure_seconds(task) for _ in range(rounds)), output=output)


def report_missing_package[Result](row: str, compute: Callable[[], Iterable[Result]]) -> Iterator[Result | NotRun]:
    """Yield the results of `compute`, and `NotRun` if it imports a package that is not installed."""
    try:
        yield from compute()
    except ModuleNotFoundError as error:
        yield NotRun(row, f'{error}; install the baselines with: pip install -e ".[bench]"')
