"""Reading, geometry, color and mixing: an epoch of NCHW batches from rows in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import albumentations as alb
import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2
from ultralytics.data.augment import LetterBox, RandomHSV

from bench.classification import JITTER, MEAN, STD, decode_with_opencv
from bench.operations.case import CLASS_COUNT, BenchmarkCase, BenchmarkInputs, CaseTable
from bench.operations.epochs import Transform, create_epoch_case
from feedframe.dataframe import DataFrame

Row = dict[str, Any]
Baselines = dict[str, Transform]
GRAY = 128
OBJECT_COUNT = 4
KEYPOINT_COUNT = 17


@dataclass(frozen=True)
class ImageCase:
    candidate: Callable[[DataFrame], DataFrame]
    baselines: Baselines
    columns: tuple[str, ...] = ("image",)
    """The input columns besides the label."""
    output_column: str = "image"
    collate: Transform = default_collate


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    side = inputs.select_by_size(24, 224)
    steps = (
        _create_reading_cases()
        | _create_geometry_cases(side)
        | _create_annotation_cases(side)
        | _create_color_cases(side)
        | _create_mixing_cases(inputs, side)
    )
    return {name: partial(_create_case, inputs, step) for name, step in steps.items()}


def _bind_image_step(method: str, *arguments: Any, **options: Any) -> Callable[[DataFrame], DataFrame]:
    return lambda frame: getattr(frame, method)("image", *arguments, **options)


def _create_reading_cases() -> dict[str, ImageCase]:
    unchanged = _wrap_array_transform("torch", lambda image: image)
    opencv: Baselines = {"OpenCV": lambda row: _create_planar_row(row, decode_with_opencv(row["path"]))}
    masks: Baselines = {
        "Pillow": lambda row: {"mask": np.array(Image.open(row["mask_path"]))},
        "OpenCV": lambda row: {"mask": cv2.imread(row["mask_path"], cv2.IMREAD_UNCHANGED)},
    }
    return {
        "batch of images": ImageCase(lambda frame: frame, unchanged),
        "read_image": ImageCase(lambda frame: frame.read_image("path"), opencv, ("path",)),
        "read_mask": ImageCase(lambda frame: frame.read_mask("mask_path", image=None), masks, ("mask_path",), "mask"),
        "cache": ImageCase(
            lambda frame: frame.read_image("path").cache("image").select("image", "label"), unchanged, ("path", "image")
        ),
    }


def _create_geometry_cases(side: int) -> dict[str, ImageCase]:
    size, letterbox = (side, side), LetterBox((side, side), padding_value=GRAY)
    pillow = _wrap_array_transform(
        "Pillow", lambda image: np.array(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
    )
    affine: dict[str, Any] = {"scale": (0.8, 1.2), "shear": (-5, 5)}
    affine_options = {"rotate": (-15, 15), "translate_percent": (-0.1, 0.1), "keep_ratio": True, "fill": (GRAY,) * 3}
    return {
        "resize": ImageCase(_bind_image_step("resize", size), _wrap_torchvision(v2.Resize(size)) | pillow),
        "resize, no antialias": ImageCase(
            _bind_image_step("resize", size, antialias=False),
            _wrap_array_transform("OpenCV", lambda image: cv2.resize(image, size)),
        ),
        "letterbox": ImageCase(
            _bind_image_step("letterbox", side),
            _wrap_array_transform("Ultralytics", lambda image: letterbox(image=image)),
        ),
        "center_crop": ImageCase(_bind_image_step("center_crop", side), _wrap_torchvision(v2.CenterCrop(side))),
        "random_crop": ImageCase(
            _bind_image_step("random_crop", side),
            _wrap_torchvision(v2.RandomCrop(side)) | _wrap_albumentations(alb.RandomCrop(*size)),
        ),
        "random_resized_crop": ImageCase(
            _bind_image_step("random_resized_crop", side), _wrap_torchvision(v2.RandomResizedCrop(side))
        ),
        "random_resized_crop, no antialias": ImageCase(
            _bind_image_step("random_resized_crop", side, antialias=False),
            _wrap_albumentations(alb.RandomResizedCrop(size)),
        ),
        "random_flip": ImageCase(
            _bind_image_step("random_flip"),
            _wrap_torchvision(v2.RandomHorizontalFlip()) | _wrap_albumentations(alb.HorizontalFlip()),
        ),
        "random_affine, no antialias": ImageCase(
            _bind_image_step("random_affine", degrees=15, translate=0.1, antialias=False, **affine),
            _wrap_albumentations(alb.Affine(**affine, **affine_options, p=1)),
        ),
    }


def _create_annotation_cases(side: int) -> dict[str, ImageCase]:
    """Each annotation type under a random resized crop."""
    crop = alb.RandomResizedCrop((side, side))
    baseline_formats: dict[str, tuple[str, dict[str, Any], Transform]] = {
        "boxes": ("bboxes", {"bbox_params": alb.BboxParams("pascal_voc", min_visibility=0.1)}, np.asarray),
        "keypoints": (
            "keypoints",
            {"keypoint_params": alb.KeypointParams("xy", remove_invisible=False)},
            lambda points: points.reshape(-1, 2),
        ),
        "masks": ("masks", {}, np.asarray),
    }

    def create_case(column: str, key: str, options: dict[str, Any], convert: Transform) -> ImageCase:
        transform, bind_annotations = alb.Compose([crop], **options), _bind_image_step(f"with_{column}", column)

        def run_albumentations(row: Row) -> Row:
            result = transform(image=row["image"], **{key: convert(row[column])})
            objects = result[key].reshape(row[column].shape) if column == "keypoints" else result[key]
            return _create_planar_row(row, result["image"]) | {column: objects}

        def collate(rows: list[Row]) -> Row:
            return {column: [torch.from_numpy(row.pop(column)) for row in rows], **default_collate(rows)}

        return ImageCase(
            lambda frame: bind_annotations(frame).random_resized_crop("image", side, antialias=False),
            {"Albumentations": run_albumentations},
            ("image", column),
            column,
            collate,
        )

    return {f"with_{column}": create_case(column, *convert) for column, convert in baseline_formats.items()}


def _create_color_cases(side: int) -> dict[str, ImageCase]:
    jitter, hsv = (JITTER, JITTER, JITTER), RandomHSV(0.015, 0.7, 0.4)
    ccv = {"resize": (side * 8 // 7, 2 * side), "aspect_ratio": 0.33, "symmetric": True, "mean": MEAN, "std": STD}
    normalize = (v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True))
    return {
        "color_jitter": ImageCase(
            _bind_image_step("color_jitter", *jitter), _wrap_albumentations(alb.ColorJitter(*jitter, hue=0, p=1))
        ),
        "color_jitter with hue": ImageCase(
            _bind_image_step("color_jitter", *jitter, 0.1), _wrap_albumentations(alb.ColorJitter(*jitter, 0.1, p=1))
        ),
        # Ultralytics works in place.
        "random_hsv": ImageCase(
            _bind_image_step("random_hsv"),
            _wrap_array_transform("Ultralytics", lambda image: hsv({"img": image.copy()})["img"]),
        ),
        "normalize": ImageCase(
            _bind_image_step("normalize", MEAN, STD),
            _wrap_albumentations(alb.Normalize(MEAN, STD)) | _wrap_torchvision(*normalize),
        ),
        "random_grayscale": ImageCase(_bind_image_step("random_grayscale", p=1), _wrap_albumentations(alb.ToGray(p=1))),
        "random_blur": ImageCase(
            _bind_image_step("random_blur", (1.0, 1.0), p=1),
            _wrap_array_transform("OpenCV", lambda image: cv2.GaussianBlur(image, (7, 7), 1)),
        ),
        "random_erase": ImageCase(
            _bind_image_step("random_erase", p=1),
            _wrap_torchvision(v2.RandomErasing(1)) | _wrap_albumentations(alb.Erasing(p=1)),
        ),
        "rand_augment": ImageCase(_bind_image_step("rand_augment"), _create_rand_augment_baselines()),
        "random_jitter": ImageCase(
            _bind_image_step("random_jitter", side, **ccv, brightness=JITTER, contrast=JITTER, saturation=JITTER),
            _wrap_torchvision(
                v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.ColorJitter(*jitter), *normalize
            ),
        ),
    }


def _create_rand_augment_baselines() -> Baselines:
    transform = v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR, fill=GRAY)
    on_pillow = _wrap_array_transform(
        "torchvision on Pillow", lambda image: np.array(transform(Image.fromarray(image)))
    )
    return _wrap_torchvision(transform) | on_pillow


def _create_mixing_cases(inputs: BenchmarkInputs, side: int) -> dict[str, ImageCase]:
    def create_mixing_case(method: str, mix: Any) -> ImageCase:
        def collate(rows: list[Row]) -> Row:
            batch = default_collate(rows)
            return dict(zip(("image", "label"), mix(batch["image"], batch["label"]), strict=True))

        step, as_floats = _bind_image_step(method, classes=CLASS_COUNT), v2.ToDtype(torch.float32, scale=True)
        return ImageCase(lambda frame: step(frame).normalize("image"), _wrap_torchvision(as_floats), collate=collate)

    return {
        "mosaic": ImageCase(
            _bind_image_step("mosaic", side),
            _wrap_array_transform("OpenCV", lambda image: _render_mosaic(image, inputs.images, side)),
        ),
        "mixup": create_mixing_case("mixup", v2.MixUp(alpha=0.2, num_classes=CLASS_COUNT)),
        "cutmix": create_mixing_case("cutmix", v2.CutMix(num_classes=CLASS_COUNT)),
    }


def _render_mosaic(image: Any, other_images: Any, side: int) -> Any:
    """Ultralytics' mosaic needs a dataset on disk, so S7 and S8 compare with that."""
    canvas = np.full((2 * side, 2 * side, 3), GRAY, np.uint8)
    y, x = np.random.randint(side // 2, 3 * side // 2, 2).tolist()
    height, width = (length * side // max(image.shape) for length in image.shape[:2])
    sources = [image, *(other_images[row] for row in np.random.randint(len(other_images), size=3))]
    for source, top, left in zip(sources, (y - height, y - height, y, y), (x - width, x) * 2, strict=True):
        window = canvas[max(top, 0) : top + height, max(left, 0) : left + width]
        visible = cv2.resize(source, (width, height))[max(-top, 0) :, max(-left, 0) :]
        window[...] = visible[: window.shape[0], : window.shape[1]]
    return canvas


def _create_planar_row(row: Row, image: Any) -> Row:
    return {"image": torch.from_numpy(image).permute(2, 0, 1), "label": row["label"]}


def _wrap_array_transform(name: str, transform: Transform) -> Baselines:
    return {name: lambda row: _create_planar_row(row, transform(row["image"]))}


def _wrap_albumentations(transform: Any) -> Baselines:
    return _wrap_array_transform("Albumentations", lambda image: transform(image=image)["image"])


def _wrap_torchvision(*transforms: Any) -> Baselines:
    """Use channels-last tensors, on which torchvision resizes fastest."""
    transform = v2.Compose(transforms) if len(transforms) > 1 else transforms[0]

    def apply_transform(row: Row) -> Row:
        planar_row = _create_planar_row(row, row["image"])
        return planar_row | {"image": transform(planar_row["image"])}

    return {"torchvision": apply_transform}


def _create_case(inputs: BenchmarkInputs, step: ImageCase) -> BenchmarkCase:
    columns = {name: _generate_column(inputs, name) for name in (*step.columns, "label")}
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if "path" in columns:
        columns.pop("image", None)
    batch = inputs.select_by_size(64, 8)
    frame = step.candidate(DataFrame(columns)).batch(batch)
    return create_epoch_case(inputs, frame, step.output_column, rows, step.baselines, batch, step.collate)


def _generate_column(inputs: BenchmarkInputs, name: str) -> Any:
    images, rng = inputs.images, np.random.default_rng(0)
    count, side = images.shape[:2]
    match name:
        case "label":
            return np.arange(count) % CLASS_COUNT
        case "boxes":
            corners = rng.uniform(0, side / 2, (count, OBJECT_COUNT, 2))
            return list(np.concatenate([corners, corners + side / 2], axis=2, dtype=np.float32))
        case "keypoints":
            return list(rng.uniform(0, side, (count, OBJECT_COUNT, KEYPOINT_COUNT, 2)).astype(np.float32))
        case "masks":
            return [
                np.stack([image[..., 0] > 50 * level for level in range(OBJECT_COUNT)]).view(np.uint8)
                for image in images
            ]
        case "path" | "mask_path":
            suffix, arrays = (".jpg", images) if name == "path" else (".png", images[..., 0] // 64)
            paths = [str(inputs.directory / f"{row}{suffix}") for row in range(count)]
            for path, array in zip(paths, arrays, strict=True):
                Image.fromarray(array).save(path, quality=90)
            return paths
    return images
