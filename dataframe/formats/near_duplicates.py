"""Finds re-encoded and resized copies of images by comparing gray thumbnails.

A k-d tree on the thumbnails' lowest frequencies returns a fixed number of candidates per image, so the search does not
compare all pairs. Each candidate is then verified in every thumbnail pixel, which separates images of one scene in
which only a small object moved.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedframe.ops.codecs.image_decoder import ImageFile

Thumbnails = NDArray[np.uint8]
"""(n, THUMBNAIL_SIDE, THUMBNAIL_SIDE)"""

THUMBNAIL_SIDE = 24
NO_MATCH = -1

_MIN_DECODED_SIDE = 4 * THUMBNAIL_SIDE
_FREQUENCY_COUNT = 4
"""Per axis."""
_CANDIDATE_COUNT = 8
_SEARCH_SLACK = 5
"""The `eps` of the approximate search. An exact one is almost quadratic among the frames of a static camera."""
_CHUNK_ROWS = 4096
# The limits are in gray levels, from 0 to 255.
_MAX_MEAN_DISTANCE = 2.0
_MAX_PIXEL_DIFFERENCE = 12
_MIN_CONTRAST = 4.0


def compute_thumbnail(file: ImageFile) -> NDArray[np.uint8]:
    """Decode `file` at a reduced size, and stretch it to a gray square."""
    reduction = file.max_reduction
    while reduction > 1 and min(file.size) < reduction * _MIN_DECODED_SIDE:
        reduction //= 2
    image = Image.fromarray(file.decode_pixels(reduction)).convert("L")
    box = 0, 0, file.size[1] / reduction, file.size[0] / reduction  # The reduced size was rounded up.
    return np.asarray(image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, box))


def find_near_duplicates(thumbnails: Thumbnails, references: Thumbnails) -> NDArray[np.int64]:
    """Return the index in `references` of a copy of each of `thumbnails`, or `NO_MATCH`."""
    from scipy.spatial import KDTree

    matches = np.full(len(thumbnails), NO_MATCH)
    if not len(thumbnails) or not len(references):
        return matches
    # A tree cannot split equal points, so it would search them linearly.
    points, reference_indices = np.unique(_compute_descriptors(references), axis=0, return_index=True)
    tree, max_distance = KDTree(points), (1 + _SEARCH_SLACK) * _MAX_MEAN_DISTANCE
    for start in range(0, len(thumbnails), _CHUNK_ROWS):
        chunk = thumbnails[start : start + _CHUNK_ROWS]
        descriptors = _compute_descriptors(chunk)
        _, neighbors = tree.query(descriptors, _CANDIDATE_COUNT, eps=_SEARCH_SLACK, distance_upper_bound=max_distance)
        has_contrast = chunk.std(axis=(1, 2)) >= _MIN_CONTRAST  # Unrelated blank images are indistinguishable.
        rows, ranks = np.nonzero((neighbors < len(points)) & has_contrast[:, None])
        candidates = reference_indices[neighbors[rows, ranks]]
        differences = np.abs(chunk[rows].astype(np.int16) - references[candidates]).max(axis=(1, 2), initial=0)
        order = np.argsort(differences, kind="stable")[: np.count_nonzero(differences <= _MAX_PIXEL_DIFFERENCE)]
        matched_rows, best = np.unique(rows[order], return_index=True)
        matches[start + matched_rows] = candidates[order[best]]
    return matches


def _compute_descriptors(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Return the lowest DCT coefficients, scaled so that a distance is a root mean square difference in gray levels."""
    from scipy.fft import dct

    basis = dct(np.eye(THUMBNAIL_SIDE, dtype=np.float32), norm="ortho")[:, :_FREQUENCY_COUNT]
    chunks = np.split(thumbnails, range(_CHUNK_ROWS, len(thumbnails), _CHUNK_ROWS))
    coefficients = np.concatenate([basis.T @ chunk @ basis for chunk in chunks])
    return np.asarray(coefficients.reshape(len(thumbnails), -1) / THUMBNAIL_SIDE)
