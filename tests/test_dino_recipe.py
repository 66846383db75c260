"""Compares the views of the manual's DINO recipe with those of the original's torchvision and Pillow transforms."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, v2

from feedframe.dataframe import DataFrame
from tests.test_docs import EXAMPLES

SAMPLE_COUNT = 300
SIZE = 32


def create_original_transform(scale, blur_p, solarize_p):
    def blur(image):
        return image.filter(ImageFilter.GaussianBlur(torch.empty(()).uniform_(0.1, 2.0).item()))

    return v2.Compose(
        [
            v2.RandomResizedCrop(SIZE, scale, interpolation=InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([blur], blur_p),
            v2.RandomSolarize(128, solarize_p),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def compute_statistics(views):
    """Per image: the mean, contrast, colorfulness, horizontal slope and sharpness."""
    values = [views, views.std(dim=(2, 3), keepdim=True), views[:, :1] - views[:, 2:], views.diff(), views.diff().abs()]
    return [value.mean(dim=(1, 2, 3)).numpy().round(2) for value in values]


@pytest.mark.parametrize(
    ("index", "parameters"),
    [(0, ((0.4, 1), 1.0, 0)), (1, ((0.4, 1), 0.1, 0.2)), (9, ((0.05, 0.4), 0.5, 0))],
)
def test_views_have_the_distribution_of_the_original(index, parameters):
    namespace = {}
    exec(EXAMPLES["docs/recipe-dino.md"][0].partition("images = ")[0], namespace)
    y, x = np.indices((50, 60)) * 4
    noise = np.random.default_rng(0).integers(0, 50, (50, 60, 1))
    pixels = (np.dstack([x * 0.8, y * 0.6, (x + y) * 0.2]) + noise).astype(np.uint8)
    branch = partial(namespace["views"][index], size=SIZE)
    frame = DataFrame({"image": [pixels] * SAMPLE_COUNT}).multi_view("image", branch)
    (actual,) = frame.batch(SAMPLE_COUNT)[0]["image"]
    transform = create_original_transform(*parameters)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = torch.stack([transform(Image.fromarray(pixels)) for _ in range(SAMPLE_COUNT)])
    assert actual.shape == expected.shape
    assert ks_2samp(compute_statistics(actual), compute_statistics(expected), axis=1).pvalue.min() > 0.001
