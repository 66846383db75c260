"""Runs a darknet network on one of Feedframe's backends, with the current weights of its torch module."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedframe.detector.backends.cpu_backend import CpuBackend
from feedframe.detector.backends.factory import Backend, build_backend, resolve_backend_gpu
from feedframe.detector.inference.detection_model import InputSpec
from feedframe.detector.inference.input_conversion import view_channels_last, view_tensor_channels_last
from feedframe.detector.inference.postprocessing import ImagePredictions, PostprocessConfig, RawHeads
from feedframe.detector.inference.preprocessing import DARKNET_FILL
from feedframe.detector.models.loader import Model
from feedframe.detector.network.graph import Weights
from feedframe.detector.network.weight_snapshot import WeightSnapshot
from feedframe.ops.errors import InputError
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.lazy_imports import torch

if TYPE_CHECKING:
    from feedframe.detector.network.torch_module import NetworkModule

_PROCESS_ATTRIBUTES = ("gpu", "pinned_gpu", "backend", "_backend_cache", "_lock")


class DarknetRunner:
    def __init__(self, model: Model, device: Device, backend: str, precision: str, thread_count: int | None) -> None:
        self.model, self.network, self.names, self.files = model, model.network, model.names, model.files
        self.name = model.files[0].name if model.files else "darknet network"
        self.input_spec = InputSpec(
            self.network.input[1:],
            model.resize_mode,
            resampling="darknet",
            fill=DARKNET_FILL,
            layout="NHWC",
            dtype="uint8",
        )
        self.options: dict[str, Any] = {"device": device, "backend": backend, "precision": precision}
        self._thread_count = thread_count
        self._module: NetworkModule | None = None
        self._initialize_process_state()
        self._get_backend()

    def _initialize_process_state(self) -> None:
        """Set the process-local attributes, which `__getstate__` omits."""
        self.gpu = self.pinned_gpu = resolve_backend_gpu(self.options["backend"], self.options["device"])
        self.backend = "torch" if self.options["backend"] == "torch" or self.gpu else "cpu"
        self._backend_cache: tuple[Backend, WeightSnapshot | None] | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _PROCESS_ATTRIBUTES}
        if self._module is not None:  # The module holds the current weights.
            state["model"] = replace(self.model, weights={})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._initialize_process_state()

    @property
    def batch_size(self) -> int:
        return self._get_backend().batch_size

    def get_module(self) -> NetworkModule:
        from feedframe.detector.network.torch_module import NetworkModule

        with self._lock, torch.inference_mode(False):
            if self._module is None:
                self._module = NetworkModule(self.network, self.model.weights).eval()
                if self._backend_cache is not None:
                    self._backend_cache = self._backend_cache[0], WeightSnapshot(self._module)
            return self._module

    def get_current_model(self) -> Model:
        return replace(self.model, weights=self._get_weights())

    def compute_predictions(
        self, images: Any, source_transforms: NDArray[np.void] | None, config: PostprocessConfig
    ) -> list[ImagePredictions]:
        return config.apply(self.network, self.compute_raw_heads(images, config.threshold), source_transforms)

    def compute_raw_heads(self, images: NDArray[np.uint8] | torch.Tensor, threshold: float = 0) -> RawHeads:
        """Run the backend, which may skip the cells whose objectness cannot exceed `threshold`."""
        backend = self._get_backend()
        view = view_tensor_channels_last if self.gpu else view_channels_last
        pixels: Any = view(images, "a batch", ("N", "H", "W"))
        if (size := tuple(pixels.shape[1:3])) != (input_size := self.input_spec.size):
            raise InputError(f"the network input size is {input_size}, not {size}; resize the images with prepare()")
        if isinstance(backend, CpuBackend):
            return backend.compute_heads(pixels, threshold)
        return backend.compute_heads(pixels)

    def _get_weights(self) -> Weights:
        return self.model.weights if self._module is None else self._module.copy_weights()

    def _get_backend(self) -> Backend:
        """Return the backend. It holds a packed copy of the weights, so it is rebuilt when they change."""
        cache = self._backend_cache
        if cache is not None and (cache[1] is None or cache[1].is_current()):
            return cache[0]
        with self._lock:
            if self._backend_cache is None or self._backend_cache is cache:  # Otherwise, another thread rebuilt it.
                snapshot = None if self._module is None else WeightSnapshot(self._module)
                options = self._thread_count, self.options["precision"], self.gpu
                backend = build_backend(self.backend, self.network, self._get_weights(), *options)
                self._backend_cache = backend, snapshot
            return self._backend_cache[0]
