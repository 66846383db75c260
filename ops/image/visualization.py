"""Draws boxes, keypoints and masks on images, and arranges images in a contact sheet."""

import base64
import colorsys
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Box = Sequence[float]

_GOLDEN_RATIO = 0.618034
_TINT_OPACITY = 128
_IGNORED_LABEL = 255
_GAP = 4
_CAPTION_HEIGHT = 16
_MAX_CAPTION_LENGTH = 200


def draw_boxes(
    image: Image.Image,
    boxes: Sequence[Box],
    labels: Sequence[int],
    texts: Sequence[str],
    *,
    line_width: int | None = None,
    font_size: int | None = None,
    allow_occlusion: bool = True,
) -> None:
    """Draw `boxes` in place, with one color per label. Earlier boxes have priority for caption positions.

    By default, lines and text scale with the image, but not beyond a fraction of the boxes. Without `allow_occlusion`,
    a caption is omitted if it would overlap another one or cover over a quarter of a box in every position.
    """
    if not len(boxes):
        return
    canvas, corners = ImageDraw.Draw(image), np.array(boxes, np.float64)
    sides = corners[:, 2:] - corners[:, :2]
    for box, label, side in zip(boxes, labels, sides.min(axis=1).tolist(), strict=True):
        width = line_width or max(1, min(_compute_line_width(image), round(side / 24)))
        canvas.rectangle(box, outline=_get_label_color(label), width=width)
    font_size = font_size or max(11, round(min(max(image.size) / 48, np.median(sides.max(axis=1)) / 7)))
    font, margin = ImageFont.load_default(font_size), max(1, font_size // 6)
    height = font.getbbox("Ag")[3] + margin
    captions = np.zeros((0, 4))
    for box, label, text in zip(boxes, labels, texts, strict=True):
        if not (text := _format_caption(text)):
            continue
        candidates = _list_caption_positions(box, font.getlength(text) + 2 * margin, height, image)
        is_free = ~_compute_intersections(candidates, captions).any(axis=1)
        is_free &= (_compute_intersections(candidates, corners) <= sides.prod(axis=1) / 4).all(axis=1)
        if allow_occlusion or is_free.any():
            caption = candidates[is_free.argmax()].tolist()
            captions = np.vstack([captions, caption])
            canvas.rectangle(caption, fill=_get_label_color(label))
            canvas.text((caption[0] + margin, caption[1]), text, fill="black", font=font)


def draw_keypoints(image: Image.Image, points: NDArray[np.float64], skeleton: Sequence[tuple[int, int]] = ()) -> None:
    """Draw (objects, k, 2 or 3) `points` in place, connecting the index pairs in `skeleton`. Skip visibility 0.

    Each keypoint index has one color.
    """
    canvas, line_width = ImageDraw.Draw(image), _compute_line_width(image)
    is_visible = np.isfinite(points).all(axis=-1) & (points[..., 2:] > 0).all(axis=-1)
    for start, end in skeleton:
        for line in points[is_visible[:, start] & is_visible[:, end]][:, [start, end], :2].reshape(-1, 4).tolist():
            canvas.line(line, fill="black", width=line_width + 2)
            canvas.line(line, fill=_get_label_color(end), width=line_width + 1)
    for (x, y), index in zip(points[is_visible][:, :2].tolist(), np.nonzero(is_visible)[-1].tolist(), strict=True):
        canvas.circle((x, y), line_width + (1 if skeleton else 2), fill=_get_label_color(index), outline="black")


def tint_masks(image: Image.Image, masks: NDArray[Any], labels: Sequence[int]) -> None:
    """Tint (objects, H, W) `masks` in place, with the same color per label as `draw_boxes`."""
    for mask, label in zip(masks, labels, strict=True):
        image.paste(_get_label_color(label), mask=Image.fromarray((mask != 0) * np.uint8(_TINT_OPACITY)))


def draw_mask_outlines(image: Image.Image, masks: NDArray[Any], labels: Sequence[int]) -> None:
    """Draw the border pixels of `masks` in place, which separates adjacent objects of one class."""
    for mask, label in zip(masks != 0, labels, strict=True):
        padded = np.pad(mask, 1)
        interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        image.paste(_get_label_color(label), mask=Image.fromarray(mask & ~interior))


def tint_label_map(image: Image.Image, labels: NDArray[Any]) -> None:
    """Tint each class of the (H, W) map `labels` in place. The value 255 is ignored."""
    for label in np.unique(labels[labels != _IGNORED_LABEL]).tolist():
        tint_masks(image, (labels == label)[None], [label])


def resize_to_float_rgb(image: NDArray[Any], size: tuple[int, int]) -> NDArray[np.float32]:
    """Resize `image` to `size` (width, height) as float RGB. uint8 values are scaled to 0..1."""
    channels = np.atleast_3d(image)
    indices = (0, 1, 2) if channels.shape[2] > 2 else (0, 0, 0)
    planes = (np.nan_to_num(channels[..., index].astype(np.float32)) for index in indices)
    resized = [np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)) for plane in planes]
    return np.asarray(np.dstack(resized) / (255 if image.dtype == np.uint8 else 1), np.float32)


def resize_nearest(maps: Any, size: tuple[int, int]) -> NDArray[Any]:
    """Resize masks or label maps, whose last axes are (H, W), to `size` (width, height)."""
    if not (maps := np.asarray(maps)).size:
        return np.zeros((0, *size[::-1]), maps.dtype)
    rows = ((np.arange(size[1]) + 0.5) * maps.shape[-2] / size[1]).astype(int)
    columns = ((np.arange(size[0]) + 0.5) * maps.shape[-1] / size[0]).astype(int)
    return np.asarray(maps[..., rows[:, None], columns])


def build_contact_sheet(images: Sequence[Image.Image], captions: Sequence[str], per_row: int | None) -> Image.Image:
    """Arrange captioned `images` in a grid that has `per_row` columns, or is roughly square by default."""
    column_count = min(len(images), per_row or max(4, math.ceil(math.sqrt(len(images)))))
    width, height = (max(sides) for sides in zip(*(image.size for image in images), strict=True))
    cell_stride = width + _GAP, height + _GAP + _CAPTION_HEIGHT * any(captions)
    size = column_count * cell_stride[0] + _GAP, math.ceil(len(images) / column_count) * cell_stride[1] + _GAP
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(11)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        cell = Image.new("RGB", (width, cell_stride[1] - _GAP), "white")  # The cell clips a long caption.
        left = (width - image.width) // 2
        cell.paste(image, (left, height - image.height))
        ImageDraw.Draw(cell).text((left, height + 1), _format_caption(caption), fill="black", font=font)
        sheet.paste(cell, (_GAP + index % column_count * cell_stride[0], _GAP + index // column_count * cell_stride[1]))
    return sheet


def encode_data_url(image: Image.Image, max_side: int, image_format: str, **options: int) -> str:
    """Downscale `image` in place to at most `max_side` pixels per side, and encode it for embedding in HTML."""
    image.thumbnail((max_side, max_side))
    image.save(buffer := io.BytesIO(), image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _format_caption(text: str) -> str:
    return " ".join(text[:_MAX_CAPTION_LENGTH].split())


def _compute_line_width(image: Image.Image) -> int:
    return max(1, round(max(image.size) / 300))


def _get_label_color(label: int) -> tuple[int, ...]:
    """Return a light background for black text. Golden-ratio hue steps keep adjacent labels distinct."""
    return tuple(round(255 * component) for component in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.6, 1))


def _list_caption_positions(box: Box, width: float, height: float, image: Image.Image) -> NDArray[np.float64]:
    """Return rectangles by preference: above `box`, inside its top edge, inside its bottom edge, and below it."""
    left = max(0, min(box[0], image.width - width))
    tops = (max(0, min(top, image.height - height)) for top in (box[1] - height, box[1], box[3] - height, box[3]))
    return np.array([(left, top, left + width, top + height) for top in tops])


def _compute_intersections(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the area that each rectangle of `first` (rows) shares with each of `second` (columns)."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.asarray(sides.clip(0).prod(axis=2))
