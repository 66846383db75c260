"""Seeded pipelines that both release 0.1.0 and the current code run, through public names only.

Editing a pipeline invalidates its fixtures: see write_fixtures.py.
"""

from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np

from feedframe.dataframe import DataFrame, to_source

FIXTURES = Path(__file__).with_name("fixtures")
STARTING_MODEL = Path(__file__).parents[1] / "detector/released_models/diounms.gguf"
TRAINING_OPTIONS = {"epochs": 2, "batch_size": 2, "seed": 5, "device": "cpu", "threads": 1}
STEPS_PER_EPOCH = 12
EPOCH_COUNT = 2
IMAGE_COUNT = 4


def create_image(index, height=12, width=16):
    """Return a uint8 HWC pattern with no symmetry and no dependence on a random generator."""
    y, x, channel = np.indices((height, width, 3))
    return ((x * (7 + 3 * channel) + y * (13 - 4 * channel) + x * y + 41 * index) % 256).astype(np.uint8)


def create_table(seed=7):
    index = np.arange(24)
    columns = {"index": index, "label": index % 5 // 2, "group": index // 3, "weight": index + 1.0}
    return DataFrame(columns, seed=seed)


def create_labeled_frame():
    indices = range(IMAGE_COUNT)
    return DataFrame({"image": [create_image(index) for index in indices], "label": indices}, seed=11)


def create_annotated_frame(boxes_only=False):
    indices = range(IMAGE_COUNT)
    columns = {
        "index": indices,
        "image": [create_image(index) for index in indices],
        "boxes": [np.float32([[1 + index, 2, 9 + index, 10], [11, index, 15, 4 + index]]) for index in indices],
        "labels": [np.array([index, index + 1]) for index in indices],
    }
    if boxes_only:
        return DataFrame(columns, seed=11).with_boxes("image").shuffle()
    columns["keypoints"] = [np.insert(boxes.reshape(2, 2, 2), 2, 1, axis=2) for boxes in columns["boxes"]]
    columns["mask"] = [image[:, :, 0] // 64 for image in columns["image"]]
    return (
        DataFrame(columns, seed=11)
        .with_boxes("image")
        .with_keypoints("image", flip_pairs=[(0, 1)])
        .with_masks("image", "mask", per_object=False)
        .shuffle()
    )


def add_random_column(frame, name="random"):
    return frame.map(lambda index, rng: rng.integers(1 << 30), "index", into=name, random=True)


def create_two_views(frame):
    for view in ("image_a", "image_b"):
        frame = frame.random_resized_crop("image", 6, into=view).random_flip(view)
    return frame.select("image_a", "image_b")


ROW_STEPS = {
    "shuffle": lambda frame: frame.shuffle(),
    "shuffle_twice": lambda frame: frame.shuffle().take(20).shuffle(),
    "filter": lambda frame: frame.shuffle().filter(lambda index: index % 3 > 0, "index"),
    "take": lambda frame: frame.shuffle().take(9),
    "split": lambda frame: frame.split([0.5, 0.25, 0.25])[1].shuffle(),
    "split_stratified": lambda frame: frame.split([0.75, 0.25], stratify="label")[0],
    "split_grouped": lambda frame: frame.split([0.5, 0.5], group="group")[1],
    "sample": lambda frame: frame.sample(10),
    "sample_weighted": lambda frame: frame.sample(30, weights="weight"),
    "sample_balanced": lambda frame: frame.sample(30, balance="label"),
    "concat": lambda frame: frame.shuffle().take(5).concat(create_table(seed=8).shuffle()).shuffle(),
    "repeat": lambda frame: frame.shuffle().repeat(2),
    "shard": lambda frame: frame.shuffle().shard(1, 5),
    "shard_equal": lambda frame: frame.shuffle().shard(2, 5, equal=True),
    "epoch": lambda frame: frame.shuffle().epoch(3),
    "batch_wrap": lambda frame: add_random_column(frame.shuffle(), "row_random").batch(5, last="wrap"),
    "batch_drop": lambda frame: frame.shuffle().batch(5, last="drop"),
    "batch_shuffle": lambda frame: frame.batch(4).shuffle(),
    "reduce": lambda frame: frame.shuffle().reduce(sum, 5),
    "combine": lambda frame: frame.shuffle().combine(5, 2),
}
GEOMETRIC_STEPS = {
    "random_crop": lambda frame: frame.random_crop("image", (8, 10), padding=2),
    "random_resized_crop": lambda frame: frame.random_resized_crop("image", 8),
    "random_flip": lambda frame: frame.random_flip("image").random_flip("image", vertical=True),
    "random_affine": lambda frame: frame.random_affine(
        "image", degrees=30, translate=0.2, scale=(0.6, 1.3), shear=8, size=10, p=0.8
    ),
    "rand_augment": lambda frame: frame.repeat(3).rand_augment("image"),
    "random_jitter": lambda frame: frame.random_jitter(
        "image",
        6,
        (8, 11),
        aspect_ratio=0.3,
        symmetric=True,
        brightness=0.3,
        contrast=0.3,
        saturation=0.3,
        lighting=0.1,
    ),
    "scheduled": lambda frame: frame.random_resized_crop("image", {0: 6, 1: 8}).random_flip("image", {0: 1.0, 1: 0.5}),
}
COLOR_STEPS = {
    "color_jitter": lambda frame: frame.color_jitter("image", 0.4, 0.4, 0.4, 0.1, p=0.8),
    "random_hsv": lambda frame: frame.random_hsv("image"),
    "random_grayscale": lambda frame: frame.random_grayscale("image", 0.5),
    "random_blur": lambda frame: frame.random_blur("image"),
    "random_erase": lambda frame: frame.random_erase("image"),
    "mixup_labels": lambda frame: frame.mixup("image", "label", alpha=1.0, classes=IMAGE_COUNT),
    "cutmix": lambda frame: frame.cutmix("image", "label", classes=IMAGE_COUNT),
    "two_views": create_two_views,
    "normalized_batch": lambda frame: (
        frame.resize("image", 9).center_crop("image", 6).random_flip("image").normalize("image", 0.5).batch(2)
    ),
}
BOX_MIXING_STEPS = {
    "mosaic": lambda frame: frame.mosaic("image", 8),
    "mixup_boxes": lambda frame: frame.letterbox("image", 8).mixup("image", p=0.7),
}
PIPELINE_NAMES = [*ROW_STEPS, *GEOMETRIC_STEPS, *COLOR_STEPS, *BOX_MIXING_STEPS]


def create_pipeline(name):
    if name in ROW_STEPS:
        return add_random_column(ROW_STEPS[name](create_table())).drop("label", "group", "weight")
    if name in GEOMETRIC_STEPS:
        return GEOMETRIC_STEPS[name](create_annotated_frame())
    if name in COLOR_STEPS:
        return COLOR_STEPS[name](create_labeled_frame().shuffle())
    return BOX_MIXING_STEPS[name](create_annotated_frame(boxes_only=True))


def compute_columns(name):
    """Iterate over the pipeline `EPOCH_COUNT` times. Return each column's flattened values and row shapes."""
    frame = create_pipeline(name)
    rows = [row for _ in range(EPOCH_COUNT) for row in frame]
    arrays = {}
    for column in rows[0]:
        values = [np.asarray(row[column]) for row in rows]
        arrays[column] = np.concatenate([value.ravel() for value in values])
        arrays[f"shape_of_{column}"] = np.array([value.shape for value in values], np.int16)
    if name in GEOMETRIC_STEPS:
        # The inverse transform of a fixed box exposes the sampled parameters even if all boxes are dropped.
        batches = frame.epoch(0).batch(1)
        arrays["source_boxes"] = np.array([to_source([np.float32([[1, 2, 4, 5]])], batch)[0] for batch in batches])
    return arrays


def create_resumable_pipeline():
    return add_random_column(create_table().shuffle().shard(1, 2)).select("index", "random").batch(3)


def list_batches(frame):
    return [{column: values.tolist() for column, values in batch.items()} for batch in frame]


def reverse_rows(image):
    return image[::-1]


def create_encoded_frame(encode=bytes):
    """Return PPM files in memory, whose cache key includes no path, inode or timestamp."""
    files = [b"P6 16 12 255\n" + create_image(index).tobytes() for index in range(IMAGE_COUNT)]
    return DataFrame({"file": [encode(file) for file in files]})


CACHED_PIPELINES = {
    "decoded": lambda directory: create_encoded_frame().read_image("file").cache("image", directory),
    "max_side": lambda directory: create_encoded_frame().read_image("file").cache("image", directory, max_side=8),
    "library_function": lambda directory: (
        create_encoded_frame(b64encode).map(b64decode, "file").read_image("file").cache("image", directory, version=2)
    ),
    "user_function": lambda directory: (
        create_encoded_frame().read_image("file").map(reverse_rows, "image").cache("image", directory)
    ),
}
