"""Pickles frames with cloudpickle, because plans contain closures."""

import io
from typing import Any

import cloudpickle

from feedframe.dataframe.plan.frame_base import FrameBase


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Bypasses the frame's `__reduce__`, which calls this module.
        if isinstance(value, FrameBase):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def serialize_frame(frame: FrameBase) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(frame)
    return file.getvalue()
