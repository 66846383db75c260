"""Renders the images with the most errors, with their boxes, masks or keypoints as an SVG overlay."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.dataframe.values.image_policy import ImagePolicy
from feedframe.detector.evaluation.coco_metrics import CocoScorer, Matches
from feedframe.detector.evaluation.html.markup import build_element, build_figure
from feedframe.detector.evaluation.html.shape_paths import format_detection_path, format_object_path
from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.image.visualization import encode_data_url
from feedframe.ops.log import logger

_BOX_TYPES = ("true positive", "false positive", "false negative")
_MAX_IMAGE_COUNT = 12
_MAX_SIDE = 640
"""The maximum side of an embedded image, and the longer side of the overlay's coordinate system."""

_Box = tuple[str, str, str, list[float]]
"""The CSS class, the caption, the path data of the mask or keypoints, and the xyxy corners."""


def render_legend() -> list[Element]:
    return [build_element("b", name, class_=name.replace(" ", "-")) for name in _BOX_TYPES]


def count_errors(scorer: CocoScorer, matches: Matches) -> NDArray[np.int64]:
    """Return the number of false positives and false negatives of each image of the annotations."""
    missed_images = scorer.annotations.image_indices[matches.missed_objects]
    images = np.concatenate([missed_images, matches.false_positives[:, -1].astype(np.int64)])
    return np.bincount(images, minlength=len(scorer.annotations))


def render_worst_images(scorer: CocoScorer, matches: Matches) -> list[Element]:
    error_counts = count_errors(scorer, matches)
    images = np.argsort(-error_counts, kind="stable")[: min(_MAX_IMAGE_COUNT, np.count_nonzero(error_counts))]
    return [render_matches(scorer, matches, image) for image in images.tolist()]


def render_matches(scorer: CocoScorer, matches: Matches, image: int, caption_prefix: str = "") -> Element:
    """Render a figure of the image at index `image`, with its true positives, false positives and false negatives."""
    annotations, titles = scorer.annotations, scorer.get_class_titles()
    missed_objects = np.intersect1d(matches.missed_objects, np.arange(*annotations.offsets[image : image + 2]))
    boxes: list[_Box] = []
    for index in missed_objects.tolist():
        shape = format_object_path(scorer, image, index)
        boxes.append(("false-negative", titles[annotations.labels[index]], shape, annotations.boxes[index].tolist()))
    for style, rows in (("true-positive", matches.true_positives), ("false-positive", matches.false_positives)):
        for x, y, width, height, score, label, shape_index, *_ in rows[rows[:, -1] == image].tolist():
            shape = format_detection_path(scorer, int(shape_index))
            boxes.append((style, f"{titles[int(label)]} {score:.0%}", shape, [x, y, x + width, y + height]))
    path, false_count = annotations.paths[image].as_py(), np.count_nonzero(matches.false_positives[:, -1] == image)
    svg = _render_image(path, tuple(annotations.sizes[image].tolist()), annotations.get_policies()[image], boxes)
    svg.set("class", scorer.iou_type)
    return build_figure(svg, f"{caption_prefix}{Path(path).name}: {false_count} FP, {len(missed_objects)} FN")


def _render_image(path: str, declared_size: tuple[int, int], policy: ImagePolicy, boxes: list[_Box]) -> Element:
    try:
        file = ImageFile(path)
        policy.orient_and_validate(file, declared_size)
        image = Image.fromarray(file.decode_pixels())
        width, height = image.size
    except InputError as error:  # A results file can be scored without the images.
        logger.warning("The report omits the pixels of an image: %s", error)
        image = None
        height, width = np.max([declared_size, (1, 1), *((box[3], box[2]) for *_, box in boxes)], axis=0)
    scale = _MAX_SIDE / max(width, height)
    size = {"width": f"{width * scale:.1f}", "height": f"{height * scale:.1f}"}
    if image is None:
        background = build_element("rect", class_="blank", **size)
    else:
        background = build_element("image", href=encode_data_url(image, _MAX_SIDE, "jpeg", quality=80), **size)
    overlay = (_render_box(*box, scale) for box in boxes)
    view = f"0 0 {size['width']} {size['height']}"
    return build_element("svg", background, *overlay, viewBox=view, style=f"width:{width * scale / _MAX_SIDE:.1%}")


def _render_box(style: str, caption: str, shape: str, corners: list[float], scale: float) -> Element:
    left, top, right, bottom = (side * scale for side in corners)
    size = {"width": f"{right - left:.1f}", "height": f"{bottom - top:.1f}"}
    rectangle = build_element("rect", x=f"{left:.1f}", y=f"{top:.1f}", **size)
    label = build_element("text", caption, x=f"{max(left, 0) + 2:.1f}", y=f"{max(top - 4, 14):.1f}")
    # The captions of many small boxes would cover the image, so they appear only on hover.
    css_class = f"{style} small" if right - left < 6 * len(caption) else style
    paths = [build_element("path", d=shape, transform=f"scale({scale:.6g})")] if shape else []
    return build_element("g", *paths, rectangle, label, class_=css_class)
