"""Files keep their gray, alpha, 16-bit and float values on request. OpenCV is the reference codec."""

import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from feedframe.detector.inference.input_conversion import convert_to_rgb_array
from feedframe.ops import InputError, read_image
from feedframe.ops.codecs.image_decoder import ImageFile

SAMPLES = np.random.default_rng(0).integers(0, 1 << 16, (6, 9, 4), np.uint16)
BYTES = (SAMPLES >> 8).astype(np.uint8)


def encode_with_opencv(pixels, suffix, *options):
    bgr = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return cv2.imencode(suffix, bgr, options)[1].tobytes()


def encode_unsigned_tiff(values):
    """Pillow writes only signed 32-bit TIFFs, so this changes the SampleFormat entry from 2 to 1."""
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    return encode_with_pillow(values.view(np.int32), "TIFF").replace(signed, unsigned)


def encode_with_pillow(pixels, format, orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "options"), [(".png", ()), (".tiff", ()), (".tiff", (cv2.IMWRITE_TIFF_COMPRESSION, 1))]
)
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("samples", [BYTES, SAMPLES], ids=["uint8", "uint16"])
def test_read_image_keeps_channels_and_bit_depth(samples, mode, suffix, options):
    expected = samples[..., : len(mode)]
    file = encode_with_opencv(expected.squeeze(), suffix, *options)
    np.testing.assert_array_equal(read_image(file, mode=mode, dtype=samples.dtype), expected, strict=True)
    floats = read_image(file, mode=mode, dtype="float32")
    assert floats.dtype == np.float32
    np.testing.assert_allclose(floats, expected / np.iinfo(samples.dtype).max, rtol=1e-6)


def test_read_image_keeps_interlaced_16_bit_color(data):
    path = str(data / "images/pngsuite/basi6a16.png")
    expected = cv2.imread(path, cv2.IMREAD_UNCHANGED)[..., [2, 1, 0, 3]]
    np.testing.assert_array_equal(read_image(path, mode="RGBA", dtype=np.uint16), expected)


def test_read_image_converts_between_modes_and_dtypes():
    file = encode_with_opencv(SAMPLES[..., :3], ".png")
    gray, alpha = read_image(file, mode="LA", dtype="uint16").transpose(2, 0, 1)
    # OpenCV rounds the luma weights to 15 bits.
    np.testing.assert_allclose(gray, cv2.cvtColor(SAMPLES[..., :3], cv2.COLOR_RGB2GRAY), atol=3)
    assert (alpha == 65535).all()
    widened = read_image(encode_with_opencv(np.uint8([[0, 1, 255]]), ".png"), dtype="uint16")
    assert widened.tolist() == [[[0] * 3, [257] * 3, [65535] * 3]]
    jpeg = encode_with_pillow(BYTES[..., 0], "JPEG")
    np.testing.assert_array_equal(read_image(jpeg, mode="L")[..., 0], Image.open(io.BytesIO(jpeg)))


def test_16_bit_layouts_that_pillow_truncates_are_rejected(data):
    for file in (data / "images/pngsuite/basn4a16.png", encode_with_opencv(SAMPLES[..., :3], ".ppm")):
        with pytest.raises(InputError, match="full depth"):
            read_image(file, dtype="uint16")
        assert read_image(file).dtype == np.uint8


@pytest.mark.parametrize(
    "values", [np.float32([[0.5, 2.9]]), np.float32([[0, np.nan]]), np.int32([[-1000, 3]]), np.int32([[0, 70000]])]
)
def test_saturating_conversion_is_an_error(values):
    file = encode_with_pillow(values, "TIFF")
    for dtype in ("uint8", "uint16"):
        with pytest.raises(InputError, match=f"would saturate {dtype}.*float32"):
            read_image(file, dtype=dtype)
    with pytest.raises(InputError, match="would saturate"):
        convert_to_rgb_array(Image.fromarray(values))
    expected = values if values.dtype == np.float32 else values / 65535
    np.testing.assert_allclose(read_image(file, mode="L", dtype="float32")[..., 0], expected, rtol=1e-6)
    np.testing.assert_array_equal(ImageFile(file).decode_labels(), values, strict=True)


@pytest.mark.parametrize("arguments", [{"mode": "BGR"}, {"dtype": "int8"}])
def test_unknown_mode_or_dtype_is_rejected(arguments):
    with pytest.raises(InputError, match="must be one of"):
        read_image(b"", **arguments)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encode_unsigned_tiff(np.uint32([[1, 4_000_000_000]])), [[1, 4_000_000_000]]),
        (encode_with_opencv(np.uint16([[[7] * 3, [300] * 3]]), ".png"), [[7, 300]]),
        (b"P5 3 1 20 " + bytes([0, 7, 20]), [[0, 7, 20]]),
        (b"P5 2 1 4095 " + np.array([1, 4094], ">u2").tobytes(), [[1, 4094]]),
        (b"P2 2 1 9 3 8 ", [[3, 8]]),
        (encode_with_pillow(np.array([[False, True]]), "PNG"), [[0, 1]]),
    ],
    ids=["uint32", "rgb16", "pgm", "pgm12", "plain-pgm", "1-bit"],
)
def test_label_maps_keep_stored_values(file, expected):
    assert ImageFile(file).decode_labels().tolist() == expected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_every_mode(orientation):
    file = encode_with_pillow(SAMPLES[..., 0], "PNG", orientation)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    np.testing.assert_array_equal(read_image(file, mode="L", dtype="uint16")[..., 0], expected)
    np.testing.assert_array_equal(ImageFile(file).decode_labels(), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pillow_image_is_oriented_once_like_its_file(format, orientation):
    file = encode_with_pillow(BYTES[..., :3], format, orientation)
    image = Image.open(io.BytesIO(file))
    for variant in (image, image, image.convert("RGBA"), ImageOps.exif_transpose(image)):
        np.testing.assert_array_equal(convert_to_rgb_array(variant), read_image(file))
