"""Image files for the cache tests, and a record of which are opened."""

import pytest
from PIL import Image

from feedframe.dataframe import DataFrame
from feedframe.ops.codecs.image_decoder import ImageFile
from tests.support.cache_fixtures import SIZES, create_noise_image


@pytest.fixture
def paths(tmp_path):
    """JPEGs, one of them with an EXIF rotation, and a PNG."""
    paths = [tmp_path / f"{row}.{'png' if row == 4 else 'jpg'}" for row in range(len(SIZES))]
    for row, path in enumerate(paths):
        exif = Image.Exif()
        exif[0x0112] = 6 if row == 2 else 1
        Image.fromarray(create_noise_image(row, SIZES[row])).save(path, exif=exif)
    return list(map(str, paths))


@pytest.fixture
def image_frame(paths):
    return DataFrame({"path": paths}).read_image("path")


@pytest.fixture
def opened_files(monkeypatch):
    """The source of each ImageFile that has been created."""
    sources, original_init = [], ImageFile.__init__

    def record_open(self, source, *arguments, **keywords):
        sources.append(source)
        original_init(self, source, *arguments, **keywords)

    monkeypatch.setattr(ImageFile, "__init__", record_open)
    return sources
