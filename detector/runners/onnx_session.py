"""Runs an ONNX file with onnxruntime, and reports its failures as `InputError`."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from feedframe.detector.backends.factory import resolve_backend_gpu
from feedframe.ops.errors import InputError
from feedframe.ops.io.files import read_bytes
from feedframe.ops.runtime.devices import Device
from feedframe.ops.runtime.lazy_imports import TorchDevice
from feedframe.ops.runtime.thread_pool import get_default_thread_count, is_worker_thread

_MAX_FILE_BYTES = 2**31
"""The size limit of a protobuf message."""
_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_SEVERITY = 4
_ERROR_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    """None is a dynamic dimension."""
    type: str
    """Such as "tensor(float)"."""

    def __str__(self) -> str:
        return f"{self.name} ({', '.join('?' if side is None else str(side) for side in self.shape)})"


def import_onnx_extra(module_name: str) -> Any:
    if not find_spec(module_name):
        advice = 'run pip install ".[onnx]" in a clone of Feedframe, on Python 3.14'
        raise InputError(f"ONNX models need {module_name}: {advice}")
    return import_module(module_name)


class OnnxSession:
    """Thread-safe. On the CPU, each worker thread runs a batch by itself, and any other caller uses all cores."""

    def __init__(self, path: Path, device: Device, thread_count: int | None) -> None:
        self.path, self._directory = path, path.absolute().parent
        self._device, self._thread_count = device, thread_count
        self.content = read_bytes(path, _MAX_FILE_BYTES)
        """Retained, since sessions are created on demand and the file may change."""
        self._initialize_process_state()
        session = self._get_session(1)
        with self._translate_errors("not a valid ONNX model"):  # A name or value may not be UTF-8.
            self.inputs = {node.name: _describe_tensor(node) for node in session.get_inputs()}
            self.outputs = {node.name: _describe_tensor(node) for node in session.get_outputs()}
            self.metadata: dict[str, str] = dict(session.get_modelmeta().custom_metadata_map)

    def _initialize_process_state(self) -> None:
        has_cuda = _CUDA_PROVIDER in import_onnx_extra("onnxruntime").get_available_providers()
        is_cpu = self._device == "auto" and not has_cuda
        self.gpu: TorchDevice | None = None if is_cpu else resolve_backend_gpu("auto", self._device)
        if self.gpu and not has_cuda:
            raise InputError(f"running {self.path} on {self.gpu} needs onnxruntime-gpu instead of onnxruntime")
        self._sessions: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("gpu", "_sessions", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._initialize_process_state()

    def run(self, output_names: list[str], inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        is_serial = self.gpu or is_worker_thread()
        session = self._get_session(1 if is_serial else self._thread_count or get_default_thread_count())
        with self._translate_errors("onnxruntime cannot run the model"):
            outputs: list[NDArray[Any]] = session.run(output_names, inputs)
        return outputs

    def _get_session(self, thread_count: int) -> Any:
        # A session's threads do not survive a fork. The parent's session stays referenced, since its destructor
        # would wait for them.
        key = thread_count, os.getpid() if thread_count > 1 else 0
        if key not in self._sessions:
            with self._lock:
                self._sessions[key] = self._sessions.get(key) or self._create_session(thread_count)
        return self._sessions[key]

    def _create_session(self, thread_count: int) -> Any:
        runtime = import_onnx_extra("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count, _FATAL_SEVERITY
        # Otherwise idle threads would spin on the cores that decode the next image.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with self._translate_errors("not a valid ONNX model"):
            directory_key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(directory_key, os.fsencode(self._directory))
            providers = [(_CUDA_PROVIDER, {"device_id": self.gpu.index})] if self.gpu else ["CPUExecutionProvider"]
            session = runtime.InferenceSession(self.content, options, providers, enable_fallback=False)
        if self.gpu and _CUDA_PROVIDER not in session.get_providers():
            raise InputError(f"onnxruntime cannot use {self.gpu}; check its CUDA libraries, or pass device='cpu'")
        return session

    @contextmanager
    def _translate_errors(self, cause: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's exception types have no common base class.
            detail = " ".join(_ERROR_PREFIX.sub("", str(error)).split())
            raise InputError(f"{self.path}: {cause}: {detail:.300}") from None


def _describe_tensor(node: Any) -> TensorInfo:
    shape = tuple(side if isinstance(side, int) and side > 0 else None for side in node.shape)
    return TensorInfo(node.name, shape, node.type)
