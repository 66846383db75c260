"""Masks, depth maps, heatmaps and labels keep their values from the source to the batch."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from feedframe.dataframe import DataFrame, to_targets
from feedframe.ops import InputError

INDICES = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3
PALETTE = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])
BLACK = np.zeros((1, 6, 8, 3), np.uint8)
MAPS = {
    "L": INDICES,
    "P": INDICES,
    "1": INDICES % 2,
    "I;16": INDICES * np.uint16(20001),
    "I": INDICES * np.int32(-100_000),
    "F": INDICES * np.float32(1.3),
}


def create_pillow_image(mode):
    image = Image.fromarray(MAPS[mode] > 0 if mode == "1" else MAPS[mode])
    if mode == "P":
        image.putpalette(PALETTE.tobytes())
    return image


def encode_image(image, format="TIFF", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def create_frame(source, name, values):
    """A frame whose column `name` gets the Pillow images in `values` through `source`."""
    if source == "dataset":
        return DataFrame.from_dataset([{"other": BLACK[0], name: value} for value in values])
    columns = {"other": BLACK.repeat(len(values), 0), "index": range(len(values))}
    if source == "map":
        return DataFrame(columns).map(lambda index: values[index], "index", into=name)
    return DataFrame(columns | {name: values})


@pytest.mark.parametrize("source", ["dataset", "map", "memory"])
@pytest.mark.parametrize("mode", MAPS)
def test_single_channel_pillow_images_keep_stored_values(source, mode):
    frame = create_frame(source, "mask", [create_pillow_image(mode)])
    np.testing.assert_array_equal(frame[0]["mask"], MAPS[mode], strict=True)
    np.testing.assert_array_equal(frame.batch(1)[0]["mask"][0].numpy(), MAPS[mode], strict=True)
    flipped = frame.with_masks("other", "mask", per_object=False).random_flip("other", 1)
    np.testing.assert_array_equal(flipped[0]["mask"], MAPS[mode][:, ::-1], strict=True)


PILLOW_IMAGES = [create_pillow_image("P"), create_pillow_image("L"), Image.new("RGBA", (8, 6), (1, 2, 3, 4))]
RGB_PIXELS = np.stack([PALETTE[INDICES], np.dstack([INDICES] * 3), BLACK[0] + np.uint8([1, 2, 3])])


@pytest.mark.parametrize("source", ["dataset", "map", "memory"])
def test_image_steps_convert_gray_and_palette_images_to_rgb(source):
    frame = create_frame(source, "pixels", PILLOW_IMAGES)
    for variant in (frame, pickle.loads(pickle.dumps(frame)), copy.deepcopy(frame)):
        np.testing.assert_array_equal(variant.random_flip("pixels", 0).column("pixels"), RGB_PIXELS)
    np.testing.assert_array_equal(frame.batch(3, "NHWC", images="pixels")[0]["pixels"], RGB_PIXELS)


@pytest.mark.parametrize("source", ["dataset", "map", "memory"])
def test_image_column_converts_pillow_images_to_rgb(source):
    np.testing.assert_array_equal([row["image"] for row in create_frame(source, "image", PILLOW_IMAGES)], RGB_PIXELS)


def test_cache_converts_gray_and_palette_images_to_rgb():
    np.testing.assert_array_equal(DataFrame({"pixels": PILLOW_IMAGES}).cache("pixels").column("pixels"), RGB_PIXELS)


def test_concat_requires_one_fill_value():
    def pad_masks(fill):
        frame = DataFrame({"image": BLACK, "masks": [MAPS["F"][None]]})
        return frame.with_masks("image", fill=fill).center_crop("image", 10)

    concatenated = pad_masks(float("nan")).concat(pad_masks(float("nan"))).random_flip("image")
    assert np.isnan(concatenated[1]["masks"]).sum() == 100 - 48
    with pytest.raises(InputError, match="'fill' of column 'masks'"):
        pad_masks(1).concat(pad_masks(2))


def test_arrays_derived_from_palette_indices_are_not_expanded():
    frame = DataFrame({"mask": [create_pillow_image("P")]})
    assert type(frame[0]["mask"]) is np.ndarray
    actual = frame.map(lambda mask: mask[::-1], "mask").random_flip("mask", 0)[0]["mask"]
    np.testing.assert_array_equal(actual[..., 0], INDICES[::-1])


@pytest.mark.parametrize("source", ["dataset", "map", "memory"])
def test_pillow_images_in_columns_apply_exif_orientation(source):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.open(io.BytesIO(encode_image(create_pillow_image("P"), "PNG", exif=exif)))
    np.testing.assert_array_equal(create_frame(source, "mask", [image])[0]["mask"], np.rot90(INDICES, -1))


def test_read_image_keeps_16_bits_until_an_image_step():
    files = DataFrame({"file": [encode_image(create_pillow_image("I;16"))] * 2})
    frame, expected = files.read_image("file", mode="L", dtype=torch.uint16), MAPS["I;16"]
    np.testing.assert_array_equal(frame[0]["image"], expected[..., None], strict=True)
    np.testing.assert_array_equal(frame.batch(2)[0]["image"][1, 0].numpy(), expected, strict=True)
    for scaled in (
        frame.batch(2, dtype="float32"),
        frame.random_flip("image", 0).batch(2),
        frame.batch(2).map(lambda images: images, "image").normalize("image"),
    ):
        np.testing.assert_allclose(scaled[0]["image"][1, 0], expected / 65535, rtol=1e-6)


def test_read_image_keeps_float_values_through_geometry():
    files = DataFrame({"file": [encode_image(create_pillow_image("F"))], "boxes": [[[1, 1, 2, 3]]]})
    frame = files.with_boxes("file").read_image("file", mode="L", dtype="float32")
    batch = frame.resize("image", (12, 16), "nearest").batch(1)[0]
    np.testing.assert_array_equal(batch["image"][0, 0], MAPS["F"].repeat(2, 0).repeat(2, 1))
    assert batch["boxes"][0].tolist() == [[2, 2, 4, 6]]
    with pytest.raises(InputError, match=r"row 0.*would saturate"):
        files.read_image("file")[0]


def test_cache_distinguishes_modes_and_rejects_other_dtypes(tmp_path):
    PILLOW_IMAGES[2].save(path := tmp_path / "a.png")
    files = DataFrame({"path": [path]})
    for mode in ("RGB", "RGBA", "L", "LA") * 2:
        frame = files.read_image("path", mode=mode).cache("image", tmp_path / "cache").random_flip("image")
        np.testing.assert_array_equal(frame[0]["image"], np.atleast_3d(PILLOW_IMAGES[2].convert(mode)), strict=True)
    for dtype in ("uint16", "float32"):
        with pytest.raises(InputError, match="cache keeps uint8"):
            files.read_image("path", dtype=dtype).cache("image", tmp_path / "cache")[0]


@pytest.mark.parametrize(
    ("mode", "fill", "expected_fill", "expected_dtype"),
    [
        ("L", None, 255, np.uint8),
        ("L", 0, 0, np.uint8),
        ("P", -100, -100, np.int16),
        ("I;16", 0, 0, np.int32),
        ("F", None, 0, np.float32),
        ("F", np.nan, np.nan, np.float32),
    ],
)
def test_read_mask_pads_with_fill(mode, fill, expected_fill, expected_dtype):
    frame = DataFrame({"image": BLACK, "file": [encode_image(create_pillow_image(mode))]})
    expected = np.pad(MAPS[mode].astype(expected_dtype), 1, constant_values=expected_fill)
    unbound = frame.read_mask("file", image=None, fill=fill)
    for bound in (frame.read_mask("file", fill=fill), unbound.with_masks("image", "mask", per_object=False)):
        np.testing.assert_array_equal(bound.center_crop("image", (8, 10))[0]["mask"], expected, strict=True)


def test_object_masks_take_fill_through_mosaic_and_rebinding():
    frame = DataFrame({"image": BLACK, "masks": [INDICES[None]]}).with_masks("image", fill=9)
    assert np.unique(frame.mosaic("image", 8)[0]["masks"]).tolist() == [0, 1, 2, 9]
    rebound = frame.center_crop("image", (8, 10)).with_masks("image", fill=7).center_crop("image", (10, 12))
    expected = np.pad(np.pad(INDICES, 1, constant_values=9), 1, constant_values=7)
    np.testing.assert_array_equal(rebound[0]["masks"][0], expected)


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", 0.5), ("int64", np.nan), ("uint64", -1), ("float16", 1e6)])
def test_unrepresentable_fill_is_rejected(dtype, fill):
    frame = DataFrame({"image": BLACK, "masks": [INDICES[None].astype(dtype)]}).with_masks("image", fill=fill)
    with pytest.raises(InputError, match="cannot be represented"):
        frame.random_flip("image")[0]


@pytest.mark.parametrize("shape", [(17, 16, 12), (3, 32, 32), (20, 20, 5)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_batch_stacks_heatmaps_and_chw_values_unchanged(shape, dtype):
    expected = np.random.default_rng(0).integers(0, 256, (4, *shape)).astype(dtype)
    for frame in (DataFrame({"value": expected}), DataFrame.from_dataset(list(torch.from_numpy(expected)), "value")):
        batches = frame.batch(2, dtype="float16")
        np.testing.assert_array_equal(torch.cat([batch["value"] for batch in batches]), expected, strict=True)
        np.testing.assert_array_equal(frame.batch(4, ragged="value")[0]["value"][3], expected[3], strict=True)


def test_batch_transposes_multispectral_images():
    pixels = np.random.default_rng(0).random((2, 10, 12, 6), np.float32)
    frame = DataFrame({"image": pixels})
    image = frame.random_flip("image", 0)
    for batches in (
        frame.batch(2, images="image"),
        image.batch(2),
        image.map(np.copy, "image").batch(2),
        image.map(np.copy, "image", keeps_geometry=True).batch(2),
        image.map(lambda value: value.transpose(2, 0, 1), "image").batch(2),
    ):
        np.testing.assert_array_equal(batches[0]["image"], pixels.transpose(0, 3, 1, 2))
    with pytest.raises(InputError, match=r"HWC or CHW.*images="):
        image.map(lambda _: np.zeros((256, 7, 7)), "image").batch(2)[0]


def test_to_targets_requires_and_adds_label_offset():
    frame = DataFrame({"image": BLACK, "boxes": [np.ones((2, 4))], "labels": [np.uint8([0, 255])]})
    batch = frame.with_boxes("image").batch(1)[0]
    assert to_targets(batch, label_offset=1)[0]["labels"].tolist() == [1, 256]
    assert to_targets(batch, label_offset=0)[0]["labels"].tolist() == [0, 255]
    with pytest.raises(TypeError, match="label_offset"):
        to_targets(batch)
    with pytest.raises(InputError, match="needs the column 'labels'"):
        to_targets(batch, "boxes", label_offset=1)


@pytest.mark.parametrize("step", ["random_flip", "normalize", "rand_augment", "read_image", "read_mask"])
def test_image_steps_reject_a_list_of_output_names(step):
    with pytest.raises(InputError, match="into must be one column name"):
        getattr(DataFrame({"image": BLACK}), step)("image", into=["a", "b"])


def test_concatenated_multispectral_mosaics_are_batched_as_images():
    mosaics = DataFrame({"image": np.zeros((4, 8, 8, 6), np.uint8)}).mosaic("image", 8)
    assert mosaics.concat(mosaics).batch(8)[0]["image"].shape == (8, 6, 16, 16)
