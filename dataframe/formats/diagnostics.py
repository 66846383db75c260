"""Dataset errors and notices. Loading raises at the first error; inspection collects all diagnostics."""

from dataclasses import dataclass, field

from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath


@dataclass(frozen=True)
class Diagnostic:
    kind: str
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.message}"


@dataclass(eq=False)
class DiagnosticCollector:
    is_collecting: bool = False
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def report_error(self, kind: str, file: StrPath, message: str, line: int = 0) -> None:
        """Raise `InputError`, or record the error if `is_collecting`. The caller then skips the record."""
        if not self.is_collecting:
            raise InputError(str(Diagnostic(kind, str(file), line or None, message)))
        self.report_notice(kind, file, message, line)

    def report_file_error(self, file: StrPath, error: InputError) -> None:
        """Like `report_error`, for an `error` whose message already starts with `file`."""
        if not self.is_collecting:
            raise error
        self.report_notice("bad-file", file, str(error).removeprefix(str(file)).lstrip(":, "))

    def report_notice(self, kind: str, file: StrPath, message: str, line: int = 0) -> None:
        """Record a non-fatal diagnostic if `is_collecting`."""
        if self.is_collecting:
            self.diagnostics.append(Diagnostic(kind, str(file), int(line) or None, message))
