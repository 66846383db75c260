"""Compares `mixup_or_cutmix` with timm's `Mixup`."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from timm.data import Mixup
from timm.data.mixup import mixup_target

from feedframe.dataframe import DataFrame
from feedframe.ops import InputError

CLASS_COUNT = 16
SIZE = 41, 32


def build_uniform_frame(row_count):
    """Each image has the single level `16 * label`, and a window of partners has each label once."""
    labels = np.arange(row_count) % CLASS_COUNT
    images = np.broadcast_to((16 * labels).astype(np.uint8)[:, None, None, None], (row_count, *SIZE, 1))
    return DataFrame({"image": images.copy(), "label": labels, "own": labels})


def mix_rows(frame, **options):
    return next(iter(frame.mixup_or_cutmix("image", classes=CLASS_COUNT, **options).batch(len(frame))))


def test_pixels_and_smoothed_labels_match_timm_for_the_same_weight():
    frame = build_uniform_frame(64)
    plain, smoothed = (mix_rows(frame.epoch(0), p=0.8, label_smoothing=value) for value in (0, 0.1))
    levels = plain["label"] @ (16.0 * torch.arange(CLASS_COUNT))
    torch.testing.assert_close(plain["image"].float().mean((1, 2, 3)), levels, atol=0.501, rtol=0)
    for own, label, actual in zip(plain["own"], plain["label"], smoothed["label"], strict=True):
        partner = label.index_fill(0, own, 0).argmax()
        expected = mixup_target(torch.stack([own, partner]), CLASS_COUNT, label[own], smoothing=0.1)[0]
        torch.testing.assert_close(actual, expected)


def test_weights_and_method_have_the_distribution_of_timm(monkeypatch):
    row_count = 3200
    frame = build_uniform_frame(row_count)
    batch = mix_rows(frame, mixup_alpha=0.4, cutmix_p=0.3, p=0.9)
    monkeypatch.setattr(np, "random", np.random.RandomState(0))
    reference = Mixup(0.4, 1.0, prob=0.9, switch_prob=0.3, mode="elem", label_smoothing=0, num_classes=CLASS_COUNT)
    source = frame.batch(row_count)[0]
    images, labels = reference(source["image"].float(), source["label"])

    def split_weights(images, labels):
        weights = labels[torch.arange(row_count), source["own"]].numpy()
        is_cutmix = (images.amax((1, 2, 3)) > images.amin((1, 2, 3))).numpy()
        return weights[is_cutmix], weights[~is_cutmix]

    samples = zip(split_weights(batch["image"], batch["label"]), split_weights(images, labels), strict=True)
    for actual, expected in samples:
        assert len(actual) == pytest.approx(len(expected), abs=0.03 * row_count)
        assert ks_2samp(actual, expected).pvalue > 0.01


def test_schedules_select_the_method_and_end_the_mixing():
    frame = build_uniform_frame(32).mixup_or_cutmix(
        "image", mixup_alpha=5, cutmix_p={0: 0, 1: 1}, p={0: 1, 2: 0}, classes=CLASS_COUNT
    )
    mixup, cutmix, unmixed = (next(iter(frame.batch(32))) for _ in range(3))
    assert all(len(image.unique()) == 1 for image in mixup["image"]) and (mixup["label"] < 1).all()
    assert sum(len(image.unique()) == 2 for image in cutmix["image"]) > 28
    assert torch.equal(unmixed["label"], torch.eye(CLASS_COUNT).repeat(2, 1))
    assert torch.equal(unmixed["image"], build_uniform_frame(32).batch(32)[0]["image"])


@pytest.mark.parametrize("name", ["mixup_alpha", "cutmix_alpha", "cutmix_p", "label_smoothing", "p"])
def test_negative_argument_is_rejected(name):
    with pytest.raises(InputError, match=f"{name} must be"):
        build_uniform_frame(2).mixup_or_cutmix("image", **{name: -1})


def test_label_smoothing_requires_class_labels():
    frame = DataFrame({"image": np.zeros((2, 4, 4, 3), np.uint8), "age": [1.5, 2.5]})
    with pytest.raises(InputError, match="'label'"):
        frame.mixup_or_cutmix("image", label_smoothing=0.1)
    with pytest.raises(InputError, match="label_smoothing needs class indices or vectors"):
        list(frame.mixup_or_cutmix("image", "age", label_smoothing=0.1))
