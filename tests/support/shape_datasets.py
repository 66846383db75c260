"""Builds small COCO datasets with random polygons, run-length encodings and keypoints."""

import warnings

import numpy as np
from pycocotools import mask as coco_mask

from tests.support.dataset_files import write_files

HEIGHT, WIDTH = 50, 100
KEYPOINT_NAMES = ["nose", "left_eye", "right_eye"]


def decode_segmentation(segmentation, size=(HEIGHT, WIDTH)):
    """Return the mask that pycocotools decodes."""
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))
    elif isinstance(segmentation["counts"], list):
        segmentation = coco_mask.frPyObjects(segmentation, *size)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Its __array__ predates NumPy 2.
        return coco_mask.decode(segmentation).astype(bool)


def encode_mask(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def create_star(rng):
    """Return a concave polygon inside the image."""
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False) + rng.uniform(0, 0.5, 9)
    offsets = rng.uniform(6, 15, (9, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return (rng.uniform(16, (WIDTH - 16, HEIGHT - 16)) + offsets).round(2).ravel().tolist()


def create_object(rng, kind):
    segmentation = [create_star(rng) for _ in range(1 + kind % 2)]
    mask = decode_segmentation(segmentation)
    if kind == 2:
        mask[::7, ::9] = False  # Holes.
        segmentation = encode_mask(mask)
    bbox = coco_mask.toBbox(encode_mask(mask))
    points = np.column_stack([bbox[:2] + bbox[2:] * rng.random((3, 2)), [2, 1, 2]]).round(2)
    fields = {"bbox": bbox.tolist(), "area": int(mask.sum()), "iscrowd": 0, "num_keypoints": 3}
    return fields | {"category_id": 1 + kind % 2, "segmentation": segmentation, "keypoints": points.ravel().tolist()}


def write_shape_dataset(root, image_count=6, seed=0):
    """Write `root`/a.json, and return its content. Each image but the last has a polygon, two polygons and an RLE."""
    rng = np.random.default_rng(seed)
    ids = range(100 * seed + 1, 100 * seed + 1 + image_count)
    objects = [create_object(rng, kind) | {"image_id": id_} for kind in range(3) for id_ in ids[:-1]]
    keypoint_fields = {"keypoints": KEYPOINT_NAMES, "skeleton": [[1, 2], [1, 3]]}
    dataset = {
        "info": {},
        "images": [{"id": id_, "file_name": f"{id_}.png", "height": HEIGHT, "width": WIDTH} for id_ in ids],
        "categories": [{"id": id_, "name": name} | keypoint_fields for id_, name in ((1, "cat"), (2, "dog"))],
        "annotations": [item | {"id": id_} for id_, item in enumerate(objects, 1)],
    }
    write_files(root, {"a.json": dataset} | {f"{id_}.png": None for id_ in ids})
    return dataset
