"""Prevents an output from overwriting an input or a file that Feedframe did not write."""

from collections.abc import Iterable
from pathlib import Path

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath, is_stream


def reject_input_overwrite(inputs: Iterable[StrPath | None], outputs: Iterable[Path]) -> None:
    """Raise InputError if an output is one of `inputs`. Files are compared by inode, which also detects links."""
    output_by_id = {_get_file_id(output): output for output in outputs if output.exists()}
    if not output_by_id:
        return
    for path in inputs:
        if path is not None and Path(path).exists() and (output := output_by_id.get(_get_file_id(Path(path)))):
            raise InputError(f"{output}: this file is an input and would be overwritten; choose another output")


def reject_unrecognized_file(output: StrPath, kind: str, *signatures: bytes) -> None:
    """Raise InputError if `output` is a non-empty file that starts with none of `signatures`.

    This protects files that are not inputs of the command, such as labels and the annotations of other splits.
    """
    target = Path(output)
    if target.is_file() and not is_stream(target):
        with target.open("rb") as file:
            header = file.read(max(map(len, signatures)))
        if header and not header.startswith(signatures):
            raise InputError(f"{output}: Feedframe did not write this file as {kind}; choose another output path")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
