"""Writes `Annotations` as one split of a Pascal VOC dataset."""

from collections.abc import Iterable
from pathlib import Path

from lxml import etree
from lxml.builder import E

from feedframe.dataframe.formats.files import map_files
from feedframe.dataframe.formats.image_export import ImageCopies, create_unique_stems, export_images
from feedframe.dataframe.values.annotations import Annotations, compute_box_areas
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import write_atomically
from feedframe.ops.log import logger


def write_voc(annotations: Annotations, root: Path, split: str, images: ImageCopies) -> None:
    """Add files to Annotations and JPEGImages under `root`, and list them in ImageSets/Main/SPLIT.txt.

    Boxes are clipped. A crowd becomes a difficult object, which evaluation also ignores.
    """
    stems = _create_stems(annotations.paths.to_pylist(), root, split)
    annotations = export_images(annotations, root / "JPEGImages", stems, images)
    boxes = annotations.clip_boxes()
    has_area = compute_box_areas(boxes) > 0
    if not has_area.all():
        logger.warning("Omitted %d boxes that have no area inside their image", (~has_area).sum())

    def build_object(index: int) -> etree._Element:
        corners = (f"{side:.3f}".rstrip("0").removesuffix(".") for side in boxes[index].tolist())
        return E.object(
            E.name(annotations.classes[annotations.labels[index]]),
            E.pose("Unspecified"),
            E.truncated("0"),
            E.difficult(str(int(annotations.crowd[index]))),
            E.bndbox(*map(E, ("xmin", "ymin", "xmax", "ymax"), corners, strict=True)),
        )

    def write_annotation(image: int) -> None:
        name, (height, width) = Path(annotations.paths[image].as_py()).name, annotations.sizes[image].tolist()
        size = E.size(E.width(str(width)), E.height(str(height)), E.depth("3"))
        objects = (index for index in range(*annotations.offsets[image : image + 2]) if has_area[index])
        try:
            element = E.annotation(E.folder("JPEGImages"), E.filename(name), size, *map(build_object, objects))
        except ValueError:
            raise InputError(f"XML cannot store the control characters in {name!r} or one of its classes") from None
        with write_atomically(root / "Annotations" / f"{stems[image]}.xml") as file:
            file.write(etree.tostring(element, encoding="utf-8", pretty_print=True))

    map_files(write_annotation, range(len(annotations)))
    with write_atomically(root / "ImageSets/Main" / f"{split}.txt") as file:
        file.write("".join(f"{stem}\n" for stem in stems).encode())


def _create_stems(paths: Iterable[str], root: Path, split: str) -> list[str]:
    """All splits share one directory, and VOC's tools split the lines of a list at whitespace."""
    stems = create_unique_stems(["_".join(path.split()) for path in paths])
    used_stems = {file.stem.lower() for file in root.glob("Annotations/*.xml")}
    while not used_stems.isdisjoint(map(str.lower, stems)):
        stems = [f"{split}_{stem}" for stem in stems]
    return stems
