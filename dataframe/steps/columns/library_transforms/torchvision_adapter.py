"""Calls torchvision v2 transforms, with their random values redirected to a generator of the row."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision import tv_tensors

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.steps.columns.library_transforms.inspection import expects_pillow_image
from feedframe.dataframe.steps.columns.library_transforms.row_adapter import RowAdapter, Sample
from feedframe.ops.errors import InputError

_RANDOM_FUNCTIONS = frozenset(
    getattr(owner, name)
    for owner, names in (
        (torch, "rand randn randint randperm rand_like randn_like randint_like"),
        (torch, "bernoulli binomial multinomial normal poisson _sample_dirichlet _standard_gamma"),
        (torch.Tensor, "bernoulli multinomial bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_"),
        (torch.Tensor, "random_ uniform_"),
    )
    for name in names.split()
)


class _GeneratorMode(TorchFunctionMode):
    """Passes a private generator to torch's random functions.

    A mode is thread-local. Seeding the global generator would need a lock, and would still race with the user's loop.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
            device = torch.device(kwargs.get("device") or next(devices, None) or torch.get_default_device())
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = kwargs | {"generator": self._generators[device]}
        return func(*args, **kwargs)


def _use_generator(rng: np.random.Generator | None) -> AbstractContextManager[Any]:
    return nullcontext() if rng is None else _GeneratorMode(int(rng.integers(1 << 63)))


class TorchvisionRowAdapter(RowAdapter):
    def __init__(self, transform: Any, columns: Sequence[Column]) -> None:
        super().__init__(columns)
        self._transform, self._expects_pillow_image = transform, expects_pillow_image(transform)

    def _transform_sample(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        pixels = np.atleast_3d(sample.image)
        if self._expects_pillow_image and pixels.dtype == np.uint8:
            image: Any = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        else:
            image = torch.from_numpy(np.require(pixels, requirements=("C", "W"))).permute(2, 0, 1)
        if not self._roles:
            with _use_generator(rng):
                return sample._replace(image=self._transform(image))
        inputs = _wrap_sample(sample, image)
        with _use_generator(rng):
            outputs = self._transform(inputs)
        label_maps = [mask.reshape(mask.shape[-2:]) for mask in outputs["maps"]]
        return Sample(outputs["image"], label_maps, outputs["masks"], outputs.get("boxes"), outputs.get("labels"))


def _wrap_sample(sample: Sample, image: Any) -> dict[str, Any]:
    inputs = {"image": tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image}
    inputs["masks"] = [tv_tensors.Mask(masks) for masks in sample.object_masks]
    label_maps = sample.label_maps
    if sample.boxes is not None:
        inputs["boxes"] = tv_tensors.BoundingBoxes(sample.boxes, format="XYXY", canvas_size=sample.image.shape[:2])
        inputs["labels"] = torch.from_numpy(sample.object_indices)
        # SanitizeBoundingBoxes filters every mask whose first axis is as long as the boxes.
        label_maps = [mask[None] if len(mask) == len(sample.boxes) else mask for mask in label_maps]
    return inputs | {"maps": [tv_tensors.Mask(mask) for mask in label_maps]}


class TorchvisionBatchAdapter:
    """Calls a transform with a batch of images and its labels."""

    def __init__(self, transform: Any, is_channels_last: bool) -> None:
        self._transform, self._is_channels_last = transform, is_channels_last

    def __call__(self, images: Any, *labels: Any, rng: np.random.Generator | None = None) -> Any:
        # torchvision transforms only the first plain tensor, and returns the others unchanged.
        are_stacked = all(isinstance(value, torch.Tensor) for value in (images, *labels))
        if not are_stacked or any(value.ndim > 2 for value in labels):
            raise InputError("after batch, a transform takes only stacked images and labels; call map before batch")
        with _use_generator(rng):
            results = self._transform(images.movedim(-1, -3) if self._is_channels_last else images, *labels)
        if not self._is_channels_last:
            return results
        images = (results[0] if labels else results).movedim(-3, -1).contiguous()
        return (images, *results[1:]) if labels else images
