"""Times Feedframe and its baselines in one run, alternating on the same images and cores."""

import argparse
import importlib
import json
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path

from bench import suites
from bench.config import BenchmarkConfig
from bench.machine import describe_machine
from bench.suite_runner import run_suite
from bench.tables import format_markdown


def main() -> None:
    modules = {module.name.partition("_")[0]: module.name for module in pkgutil.iter_modules(suites.__path__)}
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        type=str.lower,
        help=f"any of {', '.join(modules)}, or all (default: all but the slow ones)",
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared" / "data",
        help="the directory that contains coco/ and models/ (default: ../shared/data)",
    )
    parser.add_argument(
        "--rounds", type=int, default=5, help="timed rounds for each implementation; the fastest counts (default: 5)"
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the row counts; below 1 is only a smoke test"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="run only the cases whose names contain these words; may be repeated",
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    output_format.add_argument("--markdown", action="store_true", help="print Markdown tables instead of text")
    arguments = parser.parse_args()

    config = BenchmarkConfig(arguments.data, arguments.rounds, arguments.scale, only=tuple(arguments.only))
    if "all" in arguments.suites:
        arguments.suites = list(modules)
    if unknown := [name for name in arguments.suites if name not in modules]:
        parser.error(f"unknown suite {unknown[0]!r}; the suites are {', '.join(modules)}")
    if missing := [path for path in (config.weights, config.annotations, config.images) if not path.exists()]:
        parser.error(f"{missing[0]} is missing; pass the test data directory as --data")
    if config.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not config.scale > 0:
        parser.error("--scale must be above 0")
    try:
        selected_suites = {
            name: importlib.import_module(f"bench.suites.{modules[name]}") for name in arguments.suites or modules
        }
    except ModuleNotFoundError as error:
        parser.error(f'{error}; install the baselines with: pip install -e ".[bench]"')
    if not arguments.suites:
        selected_suites = {
            name: suite for name, suite in selected_suites.items() if not getattr(suite, "IS_SLOW", False)
        }

    to_stderr = arguments.json or arguments.markdown
    machine = describe_machine(config.threads)
    lines = (f"{key}: {value}" for key, value in machine.items())
    print(*lines, sep="\n", file=sys.stderr if to_stderr else sys.stdout, flush=True)
    results = {
        name.upper(): run_suite(name.upper(), suite.__name__, config, to_stderr)
        for name, suite in selected_suites.items()
    }
    if arguments.json:
        records = [
            {"suite": name, **asdict(result)} for name, suite_results in results.items() for result in suite_results
        ]
        print(json.dumps({"machine": machine, "results": records}, indent=2))
    if arguments.markdown:
        print(*(f"- {key}: {value}" for key, value in machine.items()), sep="\n")
        for (name, suite_results), suite in zip(results.items(), selected_suites.values(), strict=True):
            print(f"\n### {name}: {suite.__doc__}\n\n{format_markdown(suite_results)}")


if __name__ == "__main__":
    main()
