"""The benchmark's arithmetic, on a fake clock that the tasks advance."""

from types import SimpleNamespace

import pytest

from bench import comparison
from bench.comparison import NO_TARGET, Baseline, format_duration, run_comparison
from bench.config import BenchmarkConfig
from bench.tables import find_lowest_ratios, format_line, format_markdown


@pytest.fixture
def create_task(monkeypatch):
    """Creates tasks whose calls take `seconds` in order, repeating the last value. `log` lists the calls."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(comparison, "time", clock)

    def create(name, *seconds):
        def run_task():
            clock.now += seconds[min(create.log.count(name), len(seconds) - 1)]
            create.log.append(name)
            return name

        return run_task

    create.log = []
    return create


def test_implementations_alternate_and_the_fastest_round_is_reported(create_task):
    baseline = Baseline("Baseline", 2, {"slow": create_task("s", 9), "fast": create_task("f", 9, 7, 6, 5, 8)})
    [result] = run_comparison(
        create_task("o", 0.5, 4, 2, 3), [baseline], item_count=1000, rounds=4, describe_output=str.upper
    )
    assert "".join(create_task.log) == "osf" * 3 + "of" * 2
    assert (result.candidate_ms, result.baseline_ms, result.ratio, result.is_target_met) == (2, 5, 2.5, True)
    assert (result.baseline_settings, result.candidate_output, result.baseline_output) == ("fast", "O", "F")


def test_a_short_task_is_repeated_within_a_round(create_task):
    baseline = Baseline("Baseline", 1, {"only": create_task("p", 4)})
    [result] = run_comparison(
        create_task("o", 1), [baseline], item_count=1, rounds=1, describe_output=str, min_seconds=3
    )
    assert ("".join(create_task.log), result.candidate_ms, result.ratio) == ("opooop", 1000, 4)


def test_tables_mark_missed_targets_and_omit_absent_ones(create_task):
    baselines = [
        Baseline("A|B", 2, {"x": create_task("same", 3)}),
        Baseline("C", NO_TARGET, {"y": create_task("other", 1)}),
    ]
    missed, recorded = run_comparison(
        create_task("same", 2), baselines, item_count=1000, rounds=1, describe_output=str, row="flip"
    )
    assert format_markdown([missed, recorded]).splitlines() == [
        "| case | Feedframe | baseline | baseline time | ratio | target | outputs | met |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
        r"| flip | 2 ms/image | A\|B (x) | 3 ms | 1.50x | 2x | both same | **no** |",
        "| flip | 2 ms/image | C (y) | 1 ms | 0.50x | none | same; other |  |",
    ]
    assert format_line(missed).endswith("[both same]: NOT MET")
    assert format_line(recorded).endswith("[same; other]")


def test_the_lowest_results_are_ranked_relative_to_their_targets(create_task):
    baselines = [Baseline(str(target), target, {"": create_task(str(target), 5)}) for target in range(13)]
    results = run_comparison(create_task("candidate", 1), baselines, item_count=1, rounds=1, describe_output=str)
    assert [result.target for result in find_lowest_ratios(results)] == list(range(12, 2, -1))


def test_durations_keep_three_digits():
    formatted = list(map(format_duration, (2500, 999.9, 12.34, 0.05, 0.0004)))
    assert formatted == ["2.5 s", "1 s", "12.3 ms", "50 µs", "400 ns"]


def test_only_matches_every_word_of_one_value(tmp_path):
    rows = ["resize, small", "resize, large", "from_csv, large"]
    assert list(filter(BenchmarkConfig(tmp_path, 1, only=("Large resize", "csv")).is_selected, rows)) == rows[1:]
    assert list(filter(BenchmarkConfig(tmp_path, 1).is_selected, rows)) == rows
