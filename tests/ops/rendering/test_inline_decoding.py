import io

import numpy as np
import pytest
from PIL import Image

from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError
from feedframe.ops.geometry.transforms import create_crop, create_resize
from feedframe.ops.image.recipe import Recipe


def encode_image(seed, format="JPEG", mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (40 + seed, 90 - seed, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format)
    return file.getvalue()


def render(recipe, layer_count):
    recipe = recipe.apply_transform(create_crop(recipe.sizes, np.full((len(recipe), 2), 18), (20, 30)))
    recipe = recipe.apply_transform(create_resize(recipe.sizes, np.array([16, 16])))
    order = np.random.default_rng(0).permuted(np.arange(len(recipe)).repeat(layer_count).reshape(-1, 4), axis=1).ravel()
    layers = recipe.with_shared_sources(np.bincount(order)).take(order)
    return layers.merge_layers(layer_count, 1 / np.arange(1, layer_count + 1)).to_pixels()


@pytest.mark.parametrize("max_buffer_bytes", [0, 1 << 20])
@pytest.mark.parametrize("layer_count", [1, 2, 3])
def test_files_of_mixed_kinds_match_their_pixels_from_pillow(monkeypatch, layer_count, max_buffer_bytes):
    monkeypatch.setattr("feedframe.ops.rendering.inline_decoding._MAX_BUFFER_BYTES", max_buffer_bytes)
    contents = [encode_image(seed) for seed in range(12)]
    contents[2], contents[3] = encode_image(2, "PNG"), encode_image(3, mode="CMYK")
    contents[5] += b"trailer"
    for index in (0, 7, 8, 11):  # libjpeg warns about these bytes, so Pillow decodes the file.
        contents[index] = contents[index].replace(b"JFIF\0\1", b"JFIF\0\3")
    images = [np.asarray(Image.open(io.BytesIO(content)).convert("RGB")) for content in contents]
    actual = render(Recipe.from_files(list(map(ImageFile, contents))), layer_count)
    np.testing.assert_array_equal(actual, render(Recipe.from_arrays(images), layer_count))


def test_error_names_the_corrupt_file():
    contents = [encode_image(seed) for seed in range(4)]
    contents[2] = contents[2][:700] + b"\xff\xd9"
    files = [ImageFile(content, name=f"file {index}") for index, content in enumerate(contents)]
    with pytest.raises(InputError, match="file 2: the file is cut short"):
        render(Recipe.from_files(files), 1)
