"""The API reference is current, and the docstrings that it is generated from are complete."""

import ast
import inspect
import textwrap
from annotationlib import Format

import pytest

from docs.generate_reference import (
    FRAME_MEMBER_GROUPS,
    REFERENCE_PATH,
    Entry,
    collect_entries,
    format_entry,
    format_reference,
    parse_docstring,
    parse_section_entries,
)

ENTRIES = {
    member.name: member
    for entries in collect_entries().values()
    for entry in entries
    for member in (entry, *entry.members)
}
VALIDATOR_PREFIXES = ("require_", "validate_", "check_")


def can_raise(function):
    """Return whether the body of `function` has a `raise` statement or calls an argument validator."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        callee = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Raise) or callee.lstrip("_").startswith(VALIDATOR_PREFIXES):
            return True
    return False


def find_docstring_errors(entry):
    description, sections = parse_docstring(entry.docstring)
    errors = [] if description else ["no description"]
    if entry.function is None:
        return errors
    documented = {
        name.strip(" *") for names, _ in parse_section_entries(sections.get("Args", "")) for name in names.split(",")
    }
    expected = {parameter.name for parameter in entry.parameters}
    errors += [f"Args lacks {name}" for name in sorted(expected - documented)]
    errors += [f"Args has unknown {name}" for name in sorted(documented - expected)]
    returns_value = inspect.get_annotations(entry.function, format=Format.STRING)["return"] != "None"
    if returns_value and not (sections.get("Returns") or sections.get("Yields")):
        errors.append("no Returns")
    if can_raise(entry.function) and not parse_section_entries(sections.get("Raises", "")):
        errors.append("no Raises")
    return errors


@pytest.mark.parametrize("name", ENTRIES)
def test_docstring_is_complete(name):
    assert find_docstring_errors(ENTRIES[name]) == []


def test_reference_is_current():
    is_current = REFERENCE_PATH.read_text(encoding="utf-8") == format_reference()
    assert is_current, "docs/reference.md is stale; run `python -m docs.generate_reference`"


def test_every_frame_member_is_in_one_group():
    grouped = [f"DataFrame.{name}" for names in FRAME_MEMBER_GROUPS.values() for name in names.split()]
    assert sorted(grouped) == sorted(member.name for member in ENTRIES["DataFrame"].members)


def scale_value(value: float, *, factor: float = 2) -> float:
    """Multiply a number.

    Args:
        value: The number
            to multiply.
        factor: The multiplier.

    Returns:
        The product.

    Raises:
        ValueError: If `factor` is 0.

    Example:
        >>> scale_value(3)
        6
    """
    if not factor:
        raise ValueError("factor must not be 0")
    return value * factor


def test_sections_are_converted_to_markdown():
    entry = Entry("scale_value", inspect.getdoc(scale_value), scale_value)
    assert find_docstring_errors(entry) == []
    assert list(format_entry(entry, 3)) == [
        "### scale_value",
        "```py\nscale_value(value, *, factor=2)\n```",
        "Multiply a number.",
        "**Args:**\n\n- `value`: The number to multiply.\n- `factor`: The multiplier.",
        "**Returns:** The product.",
        "**Raises:**\n\n- `ValueError`: If `factor` is 0.",
        "```pycon\n>>> scale_value(3)\n6\n```",
    ]


def test_incomplete_docstring_is_reported():
    entry = Entry("scale_value", "Multiply.\n\nArgs:\n    value: A number.\n    scale: A typo.", scale_value)
    expected = ["Args lacks factor", "Args has unknown scale", "no Returns", "no Raises"]
    assert find_docstring_errors(entry) == expected
