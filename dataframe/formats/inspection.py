"""Computes a dataset's statistics and collects all of its diagnostics."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from feedframe.dataframe.formats.diagnostics import Diagnostic, DiagnosticCollector
from feedframe.dataframe.formats.files import map_files
from feedframe.dataframe.formats.format_detection import open_dataset
from feedframe.dataframe.formats.near_duplicates import NO_MATCH, compute_thumbnail, find_near_duplicates
from feedframe.dataframe.formats.options import DatasetOptions
from feedframe.dataframe.values.annotations import Annotations, compute_box_areas, concatenate_annotations
from feedframe.dataframe.values.column_values import compute_offsets
from feedframe.dataframe.values.image_policy import Exif, ImagePolicy, describe_size_mismatch
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import StrPath

_OVERHANG_TOLERANCE_PIXELS = 0.05
"""Exceeds the error of rounding a normalized coordinate to six digits."""
_MIN_AREAS = {"small": 0, "medium": 32**2, "large": 96**2}
"""The minimum area of each of COCO's object size ranges."""


class ImageReference(NamedTuple):
    split: str
    row: int


class _ImageSummary(NamedTuple):
    size: tuple[int, int]
    digest: bytes
    thumbnail: NDArray[np.uint8]


@dataclass(frozen=True)
class Inspection:
    format: str
    splits: dict[str, Annotations]
    problems: list[Diagnostic]
    unreadable_paths: set[str]
    """The paths of images that are missing or corrupt."""
    problem_images: dict[str, list[tuple[ImageReference, ...]]]
    """The images of each problem, by its kind. A duplicate has two."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON summary. Counts include crowd and zero-area boxes."""
        splits = {}
        classes: Counter[str] = Counter()
        for name, split in self.splits.items():
            counts = _count_classes(split)
            splits[name] = {"images": len(split), "boxes": len(split.boxes), "classes": counts}
            classes.update(counts)
        return {
            "format": self.format,
            "images": sum(map(len, self.splits.values())),
            "boxes": classes.total(),
            "classes": dict(classes),
            "crowd_boxes": sum(int(split.crowd.sum()) for split in self.splits.values()),
            "background_images": sum(int((np.diff(split.offsets) == 0).sum()) for split in self.splits.values()),
            "splits": splits,
            "box_sizes": self._summarize_box_sizes(),
            "problems": [asdict(problem) for problem in self.problems],
        }

    def get_image_paths(self) -> list[str]:
        return [path for split in self.splits.values() for path in split.paths.to_pylist()]

    def select_images(self, count: int) -> tuple[Annotations, list[str]]:
        """Return up to `count` readable images, and a caption for each.

        Images with problems are first, alternating between the kinds so that a frequent one hides no other. Evenly
        spaced images of the largest split follow.
        """
        largest = max(self.splits, key=lambda name: len(self.splits[name]))
        rows = np.flatnonzero([path not in self.unreadable_paths for path in self.splits[largest].paths.to_pylist()])
        rows = rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
        groups = chain.from_iterable(zip_longest(*self.problem_images.values(), fillvalue=()))
        candidates = chain(chain.from_iterable(groups), (ImageReference(largest, row) for row in rows.tolist()))
        readable = (image for image in candidates if _get_path(self.splits, image) not in self.unreadable_paths)
        images = list(dict.fromkeys(readable))[:count]
        images_by_kind = {kind: set(chain.from_iterable(groups)) for kind, groups in self.problem_images.items()}
        parts, captions = [self.splits[largest].take(np.empty(0, np.int64))], []
        for image in images:
            parts.append(self.splits[image.split].take(np.array([image.row])))
            kinds = ", ".join(kind for kind, affected in images_by_kind.items() if image in affected)
            split_prefix = f"{image.split}/" if len(self.splits) > 1 else ""
            captions.append(f"{kinds and f'[{kinds}] '}{split_prefix}{Path(_get_path(self.splits, image)).name}")
        return _merge_images(parts), captions

    def _summarize_box_sizes(self) -> dict[str, Any]:
        boxes = np.concatenate([np.empty((0, 4)), *(split.clip_boxes() for split in self.splits.values())])
        boxes = boxes[compute_box_areas(boxes) > 0]
        if not len(boxes):
            return {}
        counts, _ = np.histogram(compute_box_areas(boxes), [*_MIN_AREAS.values(), np.inf])
        sides = np.percentile(boxes[:, 2:] - boxes[:, :2], (0, 50, 100), axis=0).round(1).T.tolist()
        statistics = [dict(zip(("min", "median", "max"), side, strict=True)) for side in sides]
        return dict(zip(_MIN_AREAS, counts.tolist(), strict=True)) | {"width": statistics[0], "height": statistics[1]}


def inspect_dataset(
    path: StrPath, split: str | None = None, images: StrPath | None = None, **options: Unpack[DatasetOptions]
) -> Inspection:
    """Read `split`, or all splits, and decode every image. Raises only if no split can be read."""
    collector = DiagnosticCollector(is_collecting=True)
    dataset = open_dataset(path, images, collector, **options)
    splits, errors = {}, []
    for name in dataset.split_names if split is None else [dataset.resolve_split(split)]:
        try:
            splits[name] = dataset.read(name)
        except InputError as error:
            errors.append(error)
            collector.report_file_error(dataset.origin, error)
    if not splits:
        raise errors[0]
    splits = {name: _relax_policy(annotations, collector) for name, annotations in splits.items()}
    checker = _Checker(splits, collector)
    for name in splits:
        checker.check_images(name)
        checker.check_boxes(name)
    problems = list(dict.fromkeys(collector.diagnostics))
    return Inspection(dataset.format, splits, problems, checker.unreadable_paths, dict(checker.problem_images))


def _get_path(splits: dict[str, Annotations], image: ImageReference) -> str:
    return str(splits[image.split].paths[image.row].as_py())


def _merge_images(parts: list[Annotations]) -> Annotations:
    """Concatenate parts of different splits, whose ids may collide, without the boxes that have no area."""
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    parts = [
        replace(part.renumber_classes(classes), category_ids=classes, image_ids=np.full(len(part), index))
        for index, part in enumerate(parts)
    ]
    merged = concatenate_annotations(parts)
    assert merged is not None
    has_area = compute_box_areas(merged.clip_boxes()) > 0  # A frame would log a warning about the other boxes.
    return replace(merged, offsets=compute_offsets(has_area)[merged.offsets], **merged.select_objects(has_area))


def _count_classes(annotations: Annotations) -> dict[str, int]:
    counts = dict.fromkeys(annotations.classes, 0)
    for label, count in enumerate(np.bincount(annotations.labels).tolist()):
        counts[annotations.classes[label]] += count
    return counts


def _relax_policy(annotations: Annotations, collector: DiagnosticCollector) -> Annotations:
    """Report conflicting EXIF conventions, and allow reading images whose declared size is wrong."""
    try:
        exif: Exif = annotations.get_policies()[0].get_exif() if len(annotations) else "apply"
    except InputError as error:
        collector.report_notice("mixed-exif", annotations.origin, str(error))
        exif = "per_image"
    return replace(annotations, policies=np.full(len(annotations), ImagePolicy(exif, "ignore"), np.object_))


def _summarize_image(policy: ImagePolicy, image: tuple[str, tuple[int, int]]) -> _ImageSummary | InputError:
    path, declared_size = image
    try:
        file = ImageFile(path)
        policy.apply_exif_convention(file, declared_size)
        thumbnail = compute_thumbnail(file)
    except InputError as error:
        return error
    return _ImageSummary(file.size, hashlib.sha256(Path(path).read_bytes()).digest(), thumbnail)


class _Checker:
    """Reports the problems of each split, comparing its images with those of the splits before it."""

    def __init__(self, splits: dict[str, Annotations], collector: DiagnosticCollector) -> None:
        self._splits, self._collector = splits, collector
        self._image_by_digest: dict[bytes, ImageReference] = {}
        self._thumbnails: dict[ImageReference, NDArray[np.uint8]] = {}
        self.unreadable_paths: set[str] = set()
        self.problem_images: defaultdict[str, list[tuple[ImageReference, ...]]] = defaultdict(list)
        self._attribute_reader_problems()

    def check_images(self, split: str) -> None:
        """Decode the images of `split`, and fill in undeclared sizes in place."""
        annotations, thumbnails = self._splits[split], {}
        images = list(zip(annotations.paths.to_pylist(), map(tuple, annotations.sizes.tolist()), strict=True))
        results = map_files(partial(_summarize_image, annotations.get_policies()[0]), images) if images else []
        for row, ((path, declared_size), result) in enumerate(zip(images, results, strict=True)):
            image = ImageReference(split, row)
            if isinstance(result, InputError):
                self.unreadable_paths.add(path)
                kind = "unreadable-image" if os.path.exists(path) else "missing-image"  # noqa: PTH110
                self._report_problem(kind, str(result), image)
                continue
            if not all(declared_size):
                annotations.sizes[row] = result.size
            elif declared_size != result.size:
                self._report_problem(
                    "wrong-size", f"{path}: {describe_size_mismatch(result.size, declared_size)}", image
                )
            original = self._image_by_digest.setdefault(result.digest, image)
            if original == image:
                thumbnails[image] = result.thumbnail
            elif original.split == split:
                self._report_copy("duplicate-image", "{path} is the same image as {original}", image, original)
            else:
                self._report_copy("split-leak", "{path}, in {split}, is also in {first} as {original}", image, original)
        self._check_near_duplicates(thumbnails)

    def check_boxes(self, split: str) -> None:
        annotations = self._splits[split]
        assert annotations.locations
        image_indices = annotations.image_indices
        for kind, is_affected, description in _find_box_defects(annotations):
            for index in np.flatnonzero(is_affected).tolist():
                image = ImageReference(split, int(image_indices[index]))
                corners = ", ".join(f"{side:g}" for side in annotations.boxes[index].round(2))
                box = f"the {annotations.classes[annotations.labels[index]]} box [{corners}]"
                message = f"{box} of {Path(_get_path(self._splits, image)).name} {description}"
                self._report_problem(kind, message, image, line=annotations.locations.object_lines[index])

    def _check_near_duplicates(self, thumbnails: dict[ImageReference, NDArray[np.uint8]]) -> None:
        originals = list(self._thumbnails)
        matches = find_near_duplicates(np.array([*thumbnails.values()]), np.array([*self._thumbnails.values()]))
        for image, match in zip(thumbnails, matches.tolist(), strict=True):
            if match != NO_MATCH:
                template = "{path}, in {split}, looks like a re-encoded or resized copy of {original}, in {first}"
                self._report_copy("near-duplicate", template, image, originals[match])
        self._thumbnails |= thumbnails

    def _attribute_reader_problems(self) -> None:
        """Find the image of each diagnostic whose file is an image, or the annotation file of only one image."""
        images_by_file: dict[str, set[ImageReference]] = {
            problem.file: set() for problem in self._collector.diagnostics
        }
        for split, annotations in self._splits.items():
            assert annotations.locations
            for files in (annotations.locations.files, annotations.paths.to_pylist()):
                for row, file in enumerate(files):
                    if file in images_by_file:
                        images_by_file[file].add(ImageReference(split, row))
        for problem in self._collector.diagnostics:
            if len(images := images_by_file[problem.file]) == 1:
                self.problem_images[problem.kind].append(tuple(images))

    def _report_copy(self, kind: str, template: str, image: ImageReference, original: ImageReference) -> None:
        paths = {"path": _get_path(self._splits, image), "original": _get_path(self._splits, original)}
        self._report_problem(kind, template.format(**paths, split=image.split, first=original.split), image, original)

    def _report_problem(self, kind: str, message: str, *images: ImageReference, line: int | None = None) -> None:
        """Report the problem in the annotation file of `images[0]`, by default at that image's line."""
        split, row = images[0]
        locations = self._splits[split].locations
        assert locations
        file, line = locations.files[row], locations.image_lines[row] if line is None else line
        self._collector.report_notice(kind, file, message.removeprefix(f"{file}: "), line)
        self.problem_images[kind].append(images)


def _find_box_defects(annotations: Annotations) -> Iterator[tuple[str, Any, str]]:
    boxes, clipped = annotations.boxes, annotations.clip_boxes()
    is_empty = compute_box_areas(clipped) <= 0
    yield "zero-area-box", is_empty, "has no area inside the image, and is excluded from training"
    is_clipped = ~is_empty & (abs(boxes - clipped) > _OVERHANG_TOLERANCE_PIXELS).any(axis=1)
    yield "clipped-box", is_clipped, "is clipped to the image"
    records = np.column_stack([annotations.image_indices, annotations.labels, boxes])
    is_duplicate = np.asarray(np.isfinite(boxes).all(axis=1))
    is_duplicate[np.unique(records, axis=0, return_index=True)[1]] = False
    yield "duplicate-box", is_duplicate, "duplicates an earlier box"
