"""Reads YOLO datasets whose only configuration is a class list: classes.txt, or Roboflow's _darknet.labels."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from feedframe.dataframe.formats.dataset_splits import Dataset, find_split_name, group_by_split
from feedframe.dataframe.formats.diagnostics import DiagnosticCollector
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.formats.yolo_labels import LabelReader, find_label_file, find_yolo_images, require_label_files
from feedframe.dataframe.formats.yolo_shapes import build_yolo_annotations, parse_keypoint_layout
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import MIB, read_lines


def read_class_names(file: Path, declared_count: int | None = None) -> list[str]:
    """Return one name per line. A blank line may reserve a class index, unless `declared_count` rules that out."""
    if not (lines := read_lines(file, MIB)):
        raise InputError(f"{file}: the file is empty; expected one class name per line")
    for expected_line, (line, _) in enumerate(lines, 1):
        if line != expected_line and declared_count != len(lines):
            raise InputError(
                f"{file}, line {expected_line}: a blank line makes the following class indices ambiguous; "
                f"remove it, or write the name of class {expected_line - 1} on it"
            )
    return [name for _, name in lines]


def open_class_lists(
    root: Path, files: Sequence[Path], images: Path | None, collector: DiagnosticCollector, options: DatasetOptions
) -> Dataset:
    """labelImg writes a list into each directory of labels, so each label file uses the nearest list."""
    layout = parse_keypoint_layout(root, {}, options)
    names = {file: read_class_names(file) for file in files}
    longest = max(names.values(), key=len)
    classes = [*longest, *dict.fromkeys(name for name in chain(*names.values()) if name not in longest)]
    directories = {file: _find_image_directory(file, root, images, len(files)) for file in files}
    list_by_image = _assign_images(root, directories, names)
    if not list_by_image:
        raise InputError(f"{directories[files[0]]}: found no images; specify their directory (images=, --images)")

    def read_split(paths: Sequence[str]) -> Annotations:
        records = []
        for file, group in groupby(paths, list_by_image.__getitem__):
            local_classes = names[file]
            reader = LabelReader(dict(enumerate(local_classes)), 0, collector, options)
            group_records = reader.read_images(list(group), (directories[file], file.parent))
            if local_classes != classes[: len(local_classes)]:
                indices = [classes.index(name) for name in local_classes]
                for record in group_records:
                    record.objects = [item._replace(label=indices[int(item.label)]) for item in record.objects]
            records += group_records
        require_label_files(origin, records, collector)
        return build_yolo_annotations(origin, records, dict(enumerate(classes)), collector, options, layout)

    def get_directory_names(path: str) -> tuple[str, ...]:
        base = images or (root if Path(path).is_relative_to(root) else directories[list_by_image[path]])
        return Path(path).relative_to(base).parts[:-1]

    origin = files[0] if len(files) == 1 else root
    groups = group_by_split((get_directory_names(path), path) for path in sorted(list_by_image))
    return Dataset(origin, "YOLO", {name: partial(read_split, paths) for name, paths in groups.items()})


def _find_image_directory(file: Path, root: Path, images: Path | None, list_count: int) -> Path:
    if images is not None:
        parts = [part for part in file.parent.relative_to(root).parts if part != "labels"]
        return images if list_count == 1 else images.joinpath(*parts)
    if file.parent.name == "labels":
        return file.parent.parent
    mirrored = file.parent.parent.parent / "images" / file.parent.name
    return mirrored if file.parent.parent.name == "labels" and mirrored.is_dir() else file.parent


def _assign_images(root: Path, directories: Mapping[Path, Path], names: Mapping[Path, list[str]]) -> dict[str, Path]:
    """Map each image to its class list."""
    list_by_image: dict[str, Path] = {}
    for file in sorted(directories, key=lambda file: len(file.parts)):
        if directories[file].is_dir():
            list_by_image |= dict.fromkeys(find_yolo_images(directories[file]), file)
    if any(root.is_relative_to(directory) for directory in directories.values()):
        return list_by_image
    # A split that was copied out of the labeled directory has no class list.
    longest = max(names, key=lambda file: len(names[file]))
    are_lists_consistent = all(values == names[longest][: len(values)] for values in names.values())
    remaining_paths = [path for path in find_yolo_images(root) if path not in list_by_image]
    groups = group_by_split((Path(path).relative_to(root).parts[:-1], path) for path in remaining_paths)
    for split, paths in groups.items():
        if find_split_name([split]) and (label_file := next(filter(None, map(find_label_file, paths)), None)):
            if not are_lists_consistent:
                cause = f"{Path(label_file).parent} has no {longest.name}, and the other class lists differ"
                raise InputError(f"{cause}; copy the matching one into it")
            list_by_image |= dict.fromkeys(paths, longest)
    return list_by_image
