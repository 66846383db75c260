"""The names and relations of a dataset's keypoints."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

MAX_KEYPOINT_COUNT = 1000
VISIBLE = 2
"""The visibility of a labeled point that is not occluded."""

type IndexPairs = tuple[tuple[int, int], ...]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+")
_OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_COCO_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_COCO_NAMES = ("nose", *(f"{side}_{part}" for part in _COCO_PARTS for side in ("left", "right")))
_COCO_CHAINS = ((15, 13, 11, 5, 7, 9), (16, 14, 12, 6, 8, 10), (11, 12), (5, 6, 4, 2, 0, 1, 3, 5), (1, 2))


class KeypointSchema(NamedTuple):
    """The keypoints that each object of a dataset has. All indices start at 0."""

    names: tuple[str, ...]
    skeleton: IndexPairs
    """The pairs of keypoints that are drawn connected."""
    flip_pairs: IndexPairs
    """The pairs of keypoints that a mirror image swaps."""


def get_standard_skeleton(names: Sequence[str]) -> IndexPairs:
    """Return COCO's skeleton if `names` are those of its person keypoints, and otherwise no pairs."""
    return tuple(pair for chain in _COCO_CHAINS for pair in pairwise(chain)) if tuple(names) == _COCO_NAMES else ()


def find_flip_pairs(names: Sequence[str]) -> IndexPairs:
    """Pair the names that differ only in their side, such as left_eye and right_eye, or LEye and REye."""
    words = [tuple(word.lower() for word in _WORD.findall(name)) for name in names]
    index_by_words = {key: index for index, key in enumerate(words)}
    opposites = (index_by_words.get(tuple(_OPPOSITE_SIDES.get(word, word) for word in key), -1) for key in words)
    is_unique = len(index_by_words) == len(words)
    return tuple((index, opposite) for index, opposite in enumerate(opposites) if is_unique and opposite > index)
