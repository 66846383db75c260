"""Dispatches to a command, and reports input errors as one line without a traceback."""

import argparse
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from feedframe.cli import compare, convert, demo, detect, evaluate, export, inspect, train
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.lazy_imports import get_gpu_memory_error_type

_COMMANDS = {
    "demo": demo,
    "detect": detect,
    "eval": evaluate,
    "compare": compare,
    "train": train,
    "inspect": inspect,
    "export": export,
    "convert": convert,
}

# The shell's exit codes for SIGINT and SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141

_GC_THRESHOLD = 100_000
"""With the default threshold, garbage collection takes 10% of torch's import time and of compilation time."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    gc.set_threshold(_GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not be encodable.
    try:
        with _log_to_stderr():
            arguments.run_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (InputError, OSError, MemoryError, get_gpu_memory_error_type()) as error:
        print(f"feedframe: error: {_format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("feedframe: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return 0


def _build_parser() -> argparse.ArgumentParser:
    description = "Train, run and evaluate darknet YOLO detectors. `feedframe demo` shows the complete workflow."
    parser = argparse.ArgumentParser(prog="feedframe", description=description)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run_command=command.run_command)
    return parser


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, RuntimeError):  # The only RuntimeError that is caught is torch's OutOfMemoryError.
        return f"{str(error).partition('. ')[0]}; try a smaller --batch-size or --size, or -d cpu"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("feedframe"), logging.StreamHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
