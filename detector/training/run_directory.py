"""The output directory of a run: its lock, its description file and its checkpoint."""

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import PARTIAL_FILE_GLOB, RUN_LOCK_FILE, write_atomically

BEST_MODEL_FILE = "best.gguf"
LAST_MODEL_FILE = "last.gguf"
CHECKPOINT_FILE = "checkpoint.pt"
DESCRIPTION_FILE = "run.json"
METRICS_FILE = "metrics.csv"
CURVES_FILE = "curves.png"
_VERSION = 1


@contextmanager
def lock_run_directory(directory: Path, marker_name: str, description: Mapping[str, Any]) -> Iterator[None]:
    """Lock `directory`, which must be new or empty, or contain `description` in the file `marker_name`.

    The operating system releases the lock when the process exits, even after a crash.
    """
    import fcntl  # Imported here because Windows lacks it.

    marker_path, expected = directory / marker_name, {"version": _VERSION, **description}
    _validate_directory(marker_path, expected)  # Validate before creating any file.
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / RUN_LOCK_FILE).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{directory}: this directory is locked by another run") from None
        _validate_directory(marker_path, expected)
        for partial_file in directory.glob(PARTIAL_FILE_GLOB):
            partial_file.unlink()
        if not marker_path.exists():
            with write_atomically(marker_path, sync=True) as file:
                file.write(json.dumps(expected, indent=2).encode() + b"\n")
        yield


def read_marker(marker_path: Path) -> dict[str, Any] | None:
    """Return the description that `lock_run_directory` wrote, or None if the file is missing or not a JSON object."""
    try:
        description = json.loads(marker_path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError, RecursionError:
        return None
    return description if isinstance(description, dict) else None


def _validate_directory(marker_path: Path, expected: Mapping[str, Any]) -> None:
    directory = marker_path.parent
    if not marker_path.exists():
        entries = directory.iterdir() if directory.exists() else ()
        if any(not (entry.name == RUN_LOCK_FILE or entry.match(PARTIAL_FILE_GLOB)) for entry in entries):
            raise InputError(f"{directory}: this directory holds other files; choose a new or empty one")
        return
    actual = read_marker(marker_path)
    if actual is None or actual.get("version") != _VERSION or actual.keys() != expected.keys():
        raise InputError(f"{marker_path} is not from this version of Feedframe; choose a new or empty directory")
    if changes := [f"{key} was {actual[key]}, is {value}" for key, value in expected.items() if actual[key] != value]:
        raise InputError(
            f"{directory} contains another run ({'; '.join(changes)}). "
            "Repeat its command to resume it, or choose another directory"
        )


def write_checkpoint(directory: Path, state: Mapping[str, Any]) -> None:
    with write_atomically(directory / CHECKPOINT_FILE, sync=True) as file:
        try:
            torch.save({"version": _VERSION, **state}, file)
        except RuntimeError as error:  # Torch wraps the OSError of a full disk in a RuntimeError.
            raise error.__context__ or error from None


def read_checkpoint(directory: Path) -> dict[str, Any] | None:
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return None
    corruption_error = InputError(f"{path} is damaged or not a checkpoint; delete it to start this run again")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # Torch writes checksums, but does not verify them.
                raise corruption_error
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise corruption_error from error
    if not isinstance(state, dict) or "version" not in state:
        raise corruption_error
    if state["version"] != _VERSION:
        raise InputError(f"{path} has version {state['version']!r}; only {_VERSION} can be read")
    return state
