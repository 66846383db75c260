"""Reconciles an image file with its annotations: applies the EXIF convention and validates the declared size."""

import os
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.errors import InputError

Exif = Literal["apply", "ignore", "per_image"]
SizeMismatch = Literal["error", "rescale", "ignore"]
Size = tuple[int, int]
"""(height, width). Zeros mean that no size is declared."""

_ASPECT_RATIO_TOLERANCE = 0.02
_inference_locks: dict[int, threading.Lock] = {}
"""Keyed by process id, because a fork may copy a lock while it is held."""


@dataclass(eq=False)
class ImagePolicy:
    """The EXIF and size mismatch options, shared by all images of one dataset."""

    exif: Exif | Callable[[], Exif] = "apply"
    """A callable infers the convention. It reads every header, so it is called only once a file has an orientation."""
    size_mismatch: SizeMismatch = "error"
    _inferred_exif: Exif | InputError | None = None

    @cached_property
    def cache_key(self) -> int:
        """Separates the cache entries of different options. It is 0 for the defaults."""
        options = None if callable(self.exif) else self.exif, self.size_mismatch
        return 0 if options == (None, "error") else zlib.crc32(repr(options).encode())

    def get_exif(self) -> Exif:
        if not callable(self.exif):
            return self.exif
        with _inference_locks.setdefault(os.getpid(), threading.Lock()):
            try:
                self._inferred_exif = self._inferred_exif or self.exif()
            except InputError as error:
                self._inferred_exif = error
        if isinstance(self._inferred_exif, InputError):
            raise InputError(str(self._inferred_exif))
        return self._inferred_exif

    def apply_exif_convention(self, file: ImageFile, declared: Size) -> None:
        """Make `file` ignore its EXIF orientation if the annotations do."""
        if file.orientation != 1:
            exif = self.get_exif()
            if (find_exif_evidence(file, declared) if exif == "per_image" else exif) == "ignore":
                file.ignore_orientation()

    def orient_and_validate(self, file: ImageFile, declared: Size) -> None:
        """Orient `file`, and raise `InputError` if its size is then not `declared`."""
        self.apply_exif_convention(file, declared)
        if file.size != declared and all(declared) and self.size_mismatch != "ignore":
            raise file.create_error(describe_size_mismatch(file.size, declared))


def find_exif_evidence(file: ImageFile, declared: Size) -> Exif | None:
    """Return the convention that `declared` implies, which requires a non-square image rotated by 90 degrees."""
    width, height = file.size  # The stored size, if the orientation swaps the axes.
    if not file.has_swapped_axes or height == width or not all(declared):
        return None
    # Aspect ratios, because the file may have been resized since it was annotated.
    ratio = declared[0] / declared[1]
    stored_error, oriented_error = abs(ratio * width / height - 1), abs(ratio * height / width - 1)
    if min(stored_error, oriented_error) > _ASPECT_RATIO_TOLERANCE or ratio == 1:
        return None
    return "ignore" if stored_error < oriented_error else "apply"


def describe_size_mismatch(actual: Size, declared: Size) -> str:
    cause = f"the image is {actual[1]} x {actual[0]}, but its annotations declare {declared[1]} x {declared[0]}"
    ignore_advice = 'size_mismatch="ignore" (--size-mismatch ignore) if the boxes already match the file'
    if actual == declared[::-1]:
        return f"{cause}. Check exif= (--exif) and whether the file was rotated, or pass {ignore_advice}"
    return f'{cause}. Pass size_mismatch="rescale" (--size-mismatch rescale) if it was resized, or {ignore_advice}'


class Declaration(np.ndarray[Any, Any]):
    """One image's declared height and width, with its dataset's `policy`.

    An image cache identifies it only by its array values, so the policy's mutable state does not affect it.
    """

    policy: ImagePolicy

    def __array_finalize__(self, original: Any) -> None:
        if isinstance(original, Declaration):  # A copy keeps its policy.
            self.policy = original.policy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _create_declaration, (np.asarray(self), self.policy)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    @property
    def declared_size(self) -> Size:
        height, width, *_ = self.tolist()
        return height, width


def _create_declaration(values: NDArray[np.int64], policy: ImagePolicy) -> Declaration:
    declaration = values.view(Declaration)
    declaration.policy = policy
    return declaration


def create_declarations(sizes: NDArray[np.int64], policies: Iterable[ImagePolicy]) -> list[Declaration]:
    return [
        _create_declaration(np.append(size, policy.cache_key) if policy.cache_key else size, policy)
        for size, policy in zip(sizes, policies, strict=True)
    ]
