import importlib

from bench import rates
from bench.rates import Rate, measure_rate, report_missing_package
from bench.tables import format_line, format_markdown


def test_rate_is_that_of_the_fastest_round(monkeypatch):
    durations = iter([4, 2, 5])
    monkeypatch.setattr(rates, "measure_seconds", lambda task: next(durations))
    assert measure_rate("G1", lambda: "done", 1000, 3) == Rate("G1", 500, output="done")


def test_rate_below_its_target_is_marked():
    assert format_line(Rate("G1", 99_999, 100_000)).endswith("99,999 images/s (target 100,000) []: NOT MET")
    assert format_markdown([Rate("M3", 13.25, 13, "x")]).endswith("| M3 | 13.25 x | 13 |  | yes |")


def test_missing_baseline_is_reported_after_the_results_before_it():
    def compute_results():
        yield Rate("M3", 1)
        importlib.import_module("uninstalled_baseline")

    rate, skipped = report_missing_package("M3, DataLoader", compute_results)
    assert rate == Rate("M3", 1)
    assert format_line(skipped).startswith("  M3, DataLoader: not run (No module named 'uninstalled_baseline'")
