"""Splits a darknet cfg into sections of `key=value` pairs, with line numbers for error messages."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from feedframe.detector.formats.limits import MAX_TEXT_BYTES
from feedframe.ops.errors import InputError


@dataclass
class Section:
    """One cfg section. It records which keys were read, so that unsupported keys can be reported."""

    origin: str
    line: int
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    _read_keys: set[str] = field(default_factory=set)

    def create_error(self, cause: str, key: str = "") -> InputError:
        """Create an error at the line of `key`, or at the section header if `key` is absent."""
        subject = f"{key}={self.values[key]}" if key in self.values else f"[{self.kind}]"
        return InputError(f"{self.origin}, line {self.lines.get(key, self.line)}: {subject:.200} {cause}")

    def get_unread_keys(self) -> list[str]:
        return [key for key in self.values if key not in self._read_keys]

    def _read_text(self, key: str, default: object = None) -> str:
        self._read_keys.add(key)
        if key not in self.values and default is None:
            raise self.create_error(f"is missing the key {key}")
        return self.values.get(key, str(default))

    def read_choice(self, key: str, choices: Collection[str], default: str) -> str:
        value = self._read_text(key, default)
        if value not in choices:
            raise self.create_error(f"is not supported; choose from {', '.join(choices)}", key)
        return value

    def read_floats(self, key: str, default: object = None) -> tuple[float, ...]:
        items = self._read_text(key, default).rstrip(",").split(",")
        try:
            numbers = tuple(map(float, items))
        except ValueError:
            raise self.create_error("is not numeric", key) from None
        if not all(map(math.isfinite, numbers)):
            raise self.create_error("is not finite", key)
        return numbers

    def read_float(self, key: str, default: float | None = None, minimum: float = 0, limit: float = math.inf) -> float:
        value, *extra_values = self.read_floats(key, default)
        if extra_values:
            raise self.create_error("must be one number", key)
        if value < minimum:
            raise self.create_error(f"must be at least {minimum}", key)
        if value > limit:
            raise self.create_error(f"is above the limit of {limit:,}", key)
        return value

    def read_integers(self, key: str, default: object = None) -> tuple[int, ...]:
        return tuple(self._require_integer(number, key) for number in self.read_floats(key, default))

    def read_integer(self, key: str, default: int | None = None, minimum: int = 1, limit: float = math.inf) -> int:
        return self._require_integer(self.read_float(key, default, minimum, limit), key)

    def read_flag(self, key: str) -> bool:
        return self.read_integer(key, 0, minimum=0) != 0

    def _require_integer(self, number: float, key: str) -> int:
        if not number.is_integer():
            raise self.create_error("must be an integer", key)
        return int(number)


def split_sections(text: str, origin: str) -> list[Section]:
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{origin}: a cfg may have at most {MAX_TEXT_BYTES:,} characters, not {len(text):,}")
    sections: list[Section] = []
    for line_number, raw_line in enumerate(text.splitlines(), start=1):
        # Darknet also removes the whitespace inside a line.
        line = "".join(raw_line.partition("#")[0].partition(";")[0].split())
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(origin, line_number, line[1:-1]))
        elif key and equals and sections:
            sections[-1].values.setdefault(key, value)  # As in darknet, the first occurrence of a key is used.
            sections[-1].lines.setdefault(key, line_number)
        elif line:
            expected = "[section] or key=value" if sections else "[net]"
            raise InputError(f"{origin}, line {line_number}: expected {expected}, found {raw_line[:60]!r}")
    return sections
