import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from feedframe.ops import InputError, read_image
from feedframe.ops.codecs import jpeg, libjpeg
from feedframe.ops.codecs.image_decoder import ImageFile, find_images, load_files
from feedframe.ops.numeric import ceil_divide
from feedframe.ops.runtime.memory import BufferPool


def encode_noise(format="JPEG", size=(40, 60), **options):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def encode_oriented(orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_noise(exif=exif, **options)


def test_read_image_matches_pillow_on_image_corpus(data):
    paths = [path for path in find_images(data / "images") if "testorig12" not in path]
    assert len(paths) > 100
    for path in paths:
        with Image.open(path) as image:
            oriented = ImageOps.exif_transpose(image)
        if oriented.mode.startswith("I"):
            expected = np.repeat(np.asarray(oriented)[..., None] / 257, 3, axis=2)
        else:
            expected = np.asarray(oriented.convert("RGBA"))[..., :3]
        pixels = read_image(path)
        assert pixels.dtype == np.uint8
        assert ImageFile(path).size == pixels.shape[:2], path
        # The tolerance covers 16-bit to 8-bit rounding.
        np.testing.assert_allclose(pixels, expected, atol=1, err_msg=path)


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_partial_decode_matches_full_decode(data, reduction):
    class PoisonedBufferPool(BufferPool):
        def allocate(self, shape, dtype):
            return np.full(shape, 7, dtype)

    paths = [*find_images(data / "images"), *find_images(data / "coco")[:20]]
    partial_decode_count, rng = 0, np.random.default_rng(0)
    for path in (path for path in paths if "testorig12" not in path):
        file = ImageFile(path, buffers=PoisonedBufferPool())
        if reduction <= file.max_reduction:
            complete = file.decode_pixels(reduction)
            height, width = file.size
            for _ in range(6):
                (x0, x1), (y0, y1) = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (width, height))
                partial = file.decode_pixels(reduction, (x0, y0, x1, y1))
                rows, columns = (slice(a // reduction, ceil_divide(b, reduction)) for a, b in ((y0, y1), (x0, x1)))
                np.testing.assert_array_equal(partial[rows, columns], complete[rows, columns], err_msg=path)
                partial_decode_count += all((edge == 7).all() for edge in (partial[0], partial[:, 0]))
    assert partial_decode_count > 20


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_extraneous_bytes_do_not_change_preceding_rows(reduction):
    valid = encode_noise(size=(131, 77))
    expected = ImageFile(valid).decode_pixels(reduction)[: 64 // reduction]
    corrupt = ImageFile(valid[:-2] + b"trailing padding from a camera." + valid[-2:])
    for window in ((0, 0, 77, 64), None):
        np.testing.assert_array_equal(corrupt.decode_pixels(reduction, window)[: 64 // reduction], expected)


def test_12_bit_jpeg_error_includes_path(data):
    with pytest.raises(InputError, match=r"testorig12\.jpg: a 12-bit JPEG"):
        read_image(data / "images/mozjpeg/testorig12.jpg")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    file = encode_oriented(orientation, format=format)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    np.testing.assert_array_equal(read_image(file), expected)
    assert ImageFile(file).size == expected.shape[:2]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_ignore_orientation_returns_stored_pixels(format, orientation):
    file = ImageFile(encode_oriented(orientation, format=format))
    assert file.orientation == orientation
    file.ignore_orientation()
    expected = np.asarray(Image.open(io.BytesIO(encode_oriented(1, format=format))))
    assert file.size == expected.shape[:2]
    np.testing.assert_array_equal(file.decode_pixels(), expected)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_without_end_marker_decodes(progressive):
    complete = encode_noise(progressive=progressive)
    np.testing.assert_array_equal(read_image(complete[:-2]), read_image(complete))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"format": "PNG"}, {"format": "WEBP"}])
def test_truncated_file_error_includes_path(tmp_path, options):
    complete, path = encode_noise(**options), tmp_path / "사진 é.jpg"
    for length in range(0, len(complete) - 40, 7):
        path.write_bytes(complete[:length])
        with pytest.raises(InputError, match=r"사진 é\.jpg: .*(cut short|empty|decod)"):
            read_image(path)


def test_missing_file_error_includes_path(tmp_path):
    with pytest.raises(InputError, match=r"gone\.jpg: No such file"):
        read_image(tmp_path / "gone.jpg")


def test_find_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ["b/x.JPG", "a.png", "._a.png", ".DS_Store", "Thumbs.db", ".cache/y.jpg", "__MACOSX/z.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [str(tmp_path / "a.png"), str(tmp_path / "b/x.JPG")]


@given(st.data(), st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]), st.sampled_from([1, 2, 4, 8]), st.integers(0, 3))
@settings(max_examples=300)
def test_window_matches_pillow(draws, subsampling, reduction, restart_interval):
    height, width = (draws.draw(st.integers(1 if reduction == 1 else 64, 150)) for _ in range(2))
    content = encode_noise(size=(height, width), subsampling=subsampling, restart_marker_blocks=restart_interval)
    image = Image.open(io.BytesIO(content))
    image.draft(None, (width // reduction, height // reduction))
    x0, y0 = draws.draw(st.integers(0, width - 1)), draws.draw(st.integers(0, height - 1))
    x1, y1 = draws.draw(st.integers(x0 + 1, width)), draws.draw(st.integers(y0 + 1, height))
    window = np.s_[y0 // reduction : ceil_divide(y1, reduction), x0 // reduction : ceil_divide(x1, reduction)]
    actual = ImageFile(content).decode_pixels(reduction, (x0, y0, x1, y1))
    np.testing.assert_array_equal(actual[window], np.asarray(image)[window])


@pytest.mark.parametrize("reduction", [1, 4])
def test_pillow_without_exported_libjpeg_gives_the_same_pixels(monkeypatch, reduction):
    assert libjpeg.load_library()
    file = ImageFile(encode_noise(size=(131, 77)))
    expected = file.decode_pixels(reduction)
    monkeypatch.setattr(libjpeg, "load_library", lambda: None)
    np.testing.assert_array_equal(file.decode_pixels(reduction), expected)


def test_corrupt_file_does_not_affect_the_others_of_its_group():
    valid = encode_noise(size=(64, 80))
    invalid_table = valid.replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f")
    truncated = valid[: len(valid) // 2]
    contents = [valid, invalid_table, truncated, valid]
    requests = [jpeg.StreamRequest(*file, 1, None) for file in load_files(contents)]
    first, rejected, error, last = jpeg.decode_streams(requests, BufferPool())
    assert (rejected, str(error)) == (None, "the file is cut short")
    np.testing.assert_array_equal([first, last], [np.asarray(Image.open(io.BytesIO(valid)))] * 2)


def test_every_prefix_of_a_header_is_reported_as_truncated():
    content = encode_oriented(6)
    for length in range(2, content.index(b"\xff\xda") + 14):
        with pytest.raises(InputError, match="the file is cut short"):
            ImageFile(content[:length])
