"""Pickles the values and the exceptions that pass between a process and its workers."""

import io
import os
import pickle
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _classes_by_tracking_id

from feedframe.ops.runtime.lazy_imports import is_tensor, torch

_MAX_CAUSE_COUNT = 8
_parent_class_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
"""In a worker: the tracking ids of the classes that the parent pickled by value."""


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles tensors as arrays, whose memory can be passed out of band."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value) is torch.Tensor and not value.requires_grad and not vars(value):
            with suppress(TypeError, RuntimeError):  # It is sparse, quantized or on another device.
                if value.dtype == torch.bfloat16:
                    return _restore_bfloat16, (value.view(torch.int16).numpy(),)
                return _restore_tensor, (value.numpy(),)
        if isinstance(value, type) and value in _parent_class_ids:
            # Unpickling by value would overwrite the attributes of the parent's class.
            return _get_tracked_class, (_parent_class_ids[value],)
        return super().reducer_override(value)


def _restore_tensor(array: Any) -> Any:
    return torch.from_numpy(array)


def _restore_bfloat16(array: Any) -> Any:
    return torch.from_numpy(array).view(torch.bfloat16)


def _get_tracked_class(tracking_id: str) -> Any:
    return _classes_by_tracking_id[tracking_id]


def serialize_value(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    file = io.BytesIO()
    ValuePickler(file, 5, buffer_callback).dump(value)
    return file.getvalue()


def deserialize_with_new_classes(data: bytes, buffers: Iterable[Any]) -> Any:
    """Unpickle the parent's `data`. By default, cloudpickle would modify the classes that earlier pickles created."""
    _classes_by_tracking_id.clear()
    value = pickle.loads(data, buffers=buffers)
    _parent_class_ids.update({cls: tracking_id for tracking_id, cls in _classes_by_tracking_id.items()})
    return value


class RemoteTraceback(Exception):
    """The last cause of an exception that another process raised. Its message is that process's traceback."""


class SerializedError(NamedTuple):
    """An exception and its causes. Plain pickling loses the causes, and fails on most custom constructors."""

    chain: list[bytes]
    traceback_text: str

    @classmethod
    def from_exception(cls, error: BaseException) -> SerializedError:
        chain = [error]
        while chain[-1].__cause__ and len(chain) < _MAX_CAUSE_COUNT:
            chain.append(chain[-1].__cause__)
        text = f"in process {os.getpid()}\n{''.join(traceback.format_exception(error)).rstrip()}"
        return cls([_serialize_exception(cause) for cause in chain if not isinstance(cause, RemoteTraceback)], text)

    def to_exception(self) -> BaseException:
        error: BaseException = RemoteTraceback(self.traceback_text)
        for data in reversed(self.chain):
            cause, error = error, _deserialize_exception(data)
            error.__cause__ = cause
        return error


def _serialize_exception(error: BaseException) -> bytes:
    """Use the first representation that restores both the type and the message."""
    error_type, message = type(error), str(error)
    for representation in error, (error_type, error.args, vars(error)), (error_type, (message,), {}):
        with suppress(Exception):
            data = serialize_value(representation)
            restored = _deserialize_exception(data)
            if (restored.__class__.__qualname__, str(restored)) == (error_type.__qualname__, message):
                return data
    return serialize_value(RuntimeError(f"{error_type.__name__}: {message}"))


def _deserialize_exception(data: bytes) -> BaseException:
    representation = pickle.loads(data)
    if isinstance(representation, BaseException):
        return representation
    error_type, arguments, attributes = representation
    error: BaseException = error_type.__new__(error_type, *arguments)
    vars(error).update(attributes)
    return error
