"""Generates docs/reference.md from the Google-style docstrings: `python -m docs.generate_reference`."""

import ast
import inspect
import itertools
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from feedframe.dataframe import DataFrame

REFERENCE_PATH = Path(__file__).with_name("reference.md")
HEADER = """\
# API reference

<!-- fmt: off -->

Generated from the docstrings by `python -m docs.generate_reference`."""

PUBLIC_MODULES = {
    "feedframe.dataframe": None,
    "feedframe.dataframe.formats": "list_splits validation_split export_dataset",
    "feedframe.dataframe.extensions": None,
    "feedframe.detector": None,
    "feedframe.detector.ranks": "joined is_first",
    "feedframe.detector.training.demo": "run_demo",
    "feedframe.detector.training.shapes": "paint_dataset",
    "feedframe.ops": None,
}
"""Maps each public module to its public names. `None` selects the module's `__all__`."""

FRAME_MEMBER_GROUPS = {
    "Sources": (
        "from_folder from_csv from_webdataset from_parquet from_arrow from_dataset from_annotations from_coco "
        "from_videos"
    ),
    "Metadata": "columns schema classes category_ids keypoint_schema annotations",
    "Rows": "shuffle sort join filter take split sample concat repeat shard",
    "Columns": "select drop rename map map_batches",
    "Reading images": "read_image read_mask cache",
    "Geometry": "resize letterbox center_crop random_crop random_resized_crop random_flip random_affine "
    "random_perspective random_rotate90 random_zoom_out random_iou_crop",
    "Color": "color_jitter random_hsv random_grayscale random_solarize random_posterize random_gamma random_noise "
    "random_jpeg random_blur random_erase normalize",
    "Combined augmentation": "rand_augment trivial_augment random_jitter",
    "Mixing": "mosaic mixup cutmix mixup_or_cutmix copy_paste",
    "Composition": "one_of random_apply multi_view with_images",
    "Annotations": "with_boxes with_keypoints with_masks",
    "Labels and sequences": "map_classes encode one_hot copy_scalar pad truncate one_squared",
    "Batches": "batch combine reduce copy_to_gpu",
    "Epochs": "epoch set_epoch state_dict load_state_dict",
    "Execution": "options skipped to_dataset explain profile profiling",
    "Output": "column head value_counts show to_arrow to_pandas to_coco to_yolo to_webdataset to_parquet",
}

INTERNAL_MEMBERS = {
    "DataFrame": "plan from_plan with_plan next_epoch",
    "Detections": "lines",
    "Report": "scorer describe_model",
}
"""Members that have no leading underscore because other packages of the library use them."""

PROFILE_MEMBERS = ("stages", "waiting_share")
CONSTRUCTED_CLASSES = ("DataFrame", "Detector", "Evaluator")
"""The classes whose constructor is public. Instances of the others are returned by the library."""

SECTION_HEADER = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):$", re.MULTILINE)
SECTION_ENTRY = re.compile(r"^(\S[^:\n]*):\s(.*(?:\n[ \t].*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """One documented object. `function` is None for properties and classes without a public constructor."""

    name: str
    docstring: str
    function: Any = None
    attributes: tuple[tuple[str, str], ...] = ()
    members: tuple[Entry, ...] = ()

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """The parameters of `function`, without `self` and without annotations."""
        parameters = inspect.signature(self.function, annotation_format=Format.STRING).parameters.values()
        return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the text before the first section, and the dedented body of each section by title."""
    description, *parts = SECTION_HEADER.split(docstring)
    sections = {title: textwrap.dedent(body).strip() for title, body in itertools.batched(parts, 2, strict=True)}
    return description.strip(), sections


def parse_section_entries(body: str) -> list[tuple[str, str]]:
    """Return the (name, description) pairs of an Args, Attributes or Raises section."""
    return [(name, " ".join(description.split())) for name, description in SECTION_ENTRY.findall(body)]


def collect_attributes(cls: type, excluded: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each field of `cls`, and each instance attribute that has a docstring, with that docstring."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    constructors = [node for node in definition.body if getattr(node, "name", None) == "__init__"]
    for scope in (definition, *constructors):
        for statement, following in itertools.pairwise([*scope.body, None]):
            match statement:
                case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                    name = ast.unparse(target).removeprefix("self.")
                case _:
                    continue
            is_documented = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            is_field = scope is definition and isinstance(statement, ast.AnnAssign)
            if (is_documented or is_field) and not name.startswith("_") and name not in excluded:
                yield name, " ".join(following.value.value.split()) if is_documented else ""


def create_class_entry(cls: type, member_names: tuple[str, ...] | None = None) -> Entry:
    excluded = INTERNAL_MEMBERS.get(cls.__name__, "").split()
    if member_names is None:
        bases = [base for base in cls.__mro__ if base.__module__.startswith("feedframe")]
        member_names = tuple(dict.fromkeys(name for base in bases for name in vars(base)))
    members = []
    for name in member_names:
        if name.startswith("_") or name in excluded:
            continue
        member = getattr(cls, name)
        is_property = isinstance(member, property | cached_property)
        if is_property or callable(member):
            function = None if is_property else member
            members.append(Entry(f"{cls.__name__}.{name}", inspect.getdoc(member) or "", function))
    docstring, constructor = inspect.cleandoc(cls.__doc__ or ""), None
    if cls.__name__ in CONSTRUCTED_CLASSES:
        constructor = cls.__init__
        docstring += "\n\n" + inspect.cleandoc(constructor.__doc__ or "")
    return Entry(cls.__name__, docstring, constructor, tuple(collect_attributes(cls, excluded)), tuple(members))


def collect_entries() -> dict[str, list[Entry]]:
    """Return the entries of the public API by section title."""
    sections: dict[str, list[Entry]] = {}
    for module_name, names in PUBLIC_MODULES.items():
        module = import_module(module_name)
        entries = sections[module_name] = []
        for name in names.split() if names else module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                entries.append(create_class_entry(value))
            elif inspect.isfunction(inspect.unwrap(value)):
                entries.append(Entry(name, inspect.getdoc(value) or "", value))
        entries.sort(key=lambda entry: not entry.members)
    profile_class = type(DataFrame({"x": [0]}).profile())
    sections["Result types"] = [create_class_entry(profile_class, PROFILE_MEMBERS)]
    return sections


def format_link(name: str, text: str) -> str:
    return f"[{text}](#{name.replace('.', '').replace(' ', '-').lower()})"


def format_signature(entry: Entry) -> str:
    signature = entry.name + str(inspect.Signature(entry.parameters))
    return textwrap.fill(signature, 100, subsequent_indent="    ", break_on_hyphens=False)


def format_entry(entry: Entry, level: int) -> Iterator[str]:
    """Yield the Markdown blocks of `entry`, without its members."""
    description, sections = parse_docstring(entry.docstring)
    yield f"{'#' * level} {entry.name}"
    if entry.function:
        yield f"```py\n{format_signature(entry)}\n```"
    yield description
    if entry.attributes and "Attributes" not in sections:
        yield format_list("Attributes", list(entry.attributes))
    for title, body in sections.items():
        if title.startswith("Example"):
            yield f"```pycon\n{body}\n```"
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {' '.join(body.split())}"
        else:
            yield format_list(title, parse_section_entries(body))


def format_list(title: str, items: list[tuple[str, str]]) -> str:
    lines = [f"- `{name}`: {description}".removesuffix(": ") for name, description in items]
    return f"**{title}:**\n\n" + "\n".join(lines)


def format_reference() -> str:
    index, blocks = ["| Section | Contents |", "|---|---|"], []
    for title, entries in collect_entries().items():
        links = ", ".join(format_link(entry.name, f"`{entry.name}`") for entry in entries)
        index.append(f"| {format_link(title, title)} | {links} |")
        blocks.append(f"## {title}")
        for entry in entries:
            blocks.extend(format_entry(entry, 3))
            members = {member.name.partition(".")[2]: member for member in entry.members}
            if entry.name == "DataFrame":
                table = ["| Group | Members |", "|---|---|"]
                for group, names in FRAME_MEMBER_GROUPS.items():
                    links = ", ".join(format_link(f"DataFrame.{name}", f"`{name}`") for name in names.split())
                    table.append(f"| {group} | {links} |")
                blocks.append("\n".join(table))
                members = {name: members[name] for name in " ".join(FRAME_MEMBER_GROUPS.values()).split()}
            for member in members.values():
                blocks.extend(format_entry(member, 4))
    return "\n\n".join(filter(None, [HEADER, "\n".join(index), *blocks])) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(format_reference(), encoding="utf-8")
