import numpy as np
import pytest
import torch

from feedframe.dataframe import DataFrame
from feedframe.detector import Detections
from feedframe.ops.errors import InputError

BOXES = np.float32([[0, 0, 10, 10], [0, 0, 20, 20], [5, 5, 35, 35]])
DETECTIONS = Detections(BOXES, np.float32([0.9, 0.5, 0.25]), np.array([1, 0, 1]), ["dog", "cat", "dog"], (40, 40))


def create_grid_detections():
    """100 boxes of 40 pixels, 10 pixels apart, in a large image."""
    corners = np.indices((10, 10)).reshape(2, -1).T * 50 + 1000
    boxes = np.float32(np.hstack([corners, corners + 40]))
    return Detections(boxes, np.full(100, 0.5, np.float32), np.zeros(100, int), ["pedestrian"] * 100, (2000, 4000))


def measure_hidden_fraction(**options):
    detections = create_grid_detections()
    is_drawn = np.array(detections.draw(np.zeros((2000, 4000, 3), np.uint8), **options)).any(axis=2)
    return np.array([is_drawn[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in detections.boxes.astype(int)])


@pytest.mark.parametrize(
    ("index", "rows"),
    [(slice(1, None), [1, 2]), ([2, 0], [2, 0]), ([], []), (BOXES[:, 0] == 0, [0, 1]), (torch.tensor([1]), [1])],
)
def test_index_selects_all_fields(index, rows):
    selected = DETECTIONS[index]
    assert selected.to_list() == [DETECTIONS.to_list()[row] for row in rows]
    assert (selected.labels.tolist(), selected.boxes.shape) == (DETECTIONS.labels[rows].tolist(), (len(rows), 4))


def test_integer_index_and_iteration_give_single_objects():
    last = DETECTIONS[-1]
    assert (last.box.tolist(), last.score, last.label, last.name) == ([5, 5, 35, 35], 0.25, 1, "dog")
    assert [item.name for item in DETECTIONS] == DETECTIONS.names
    with pytest.raises(IndexError):
        DETECTIONS[3]


def test_frame_treats_detections_as_one_value():
    frame = DataFrame({"index": [0, 1]}).map(lambda index: DETECTIONS, "index", into="detections")
    assert frame[0]["detections"].names == DETECTIONS.names
    assert list(map(type, frame.batch(2)[0]["detections"])) == [Detections, Detections]


@pytest.mark.parametrize(
    ("conditions", "scores"),
    [
        ({"threshold": 0.5}, [0.9]),
        ({"classes": "dog"}, [0.9, 0.25]),
        ({"classes": [0, "bird"]}, [0.5]),
        ({"classes": 1, "min_area": 400}, [0.25]),
        ({"max_area": 400}, [0.9, 0.5]),
    ],
)
def test_filter_applies_all_conditions(conditions, scores):
    assert DETECTIONS.filter(**conditions).scores.tolist() == pytest.approx(scores)
    assert not DETECTIONS[:0].filter(**conditions)


def test_draw_keeps_small_objects_visible():
    assert measure_hidden_fraction().max() < 0.6
    assert measure_hidden_fraction(captions="none", line_width=1).max() < 0.05
    assert measure_hidden_fraction(captions="all", font_size=80).mean() > 0.8
    with pytest.raises(InputError, match="captions must be one of"):
        measure_hidden_fraction(captions=False)


@pytest.mark.parametrize("shape", [(20, 20, 3), (40, 41, 3)])
def test_draw_rejects_an_image_of_another_size(shape):
    with pytest.raises(InputError, match=r"refer to an image of \(40, 40\)"):
        DETECTIONS.draw(np.zeros(shape, np.uint8))


def test_a_column_of_detections_converts_to_lists_of_structs():
    table = DataFrame({"detections": [DETECTIONS[:0], DETECTIONS[:1]]}).to_arrow()
    assert table["detections"].to_pylist() == [[], [{"name": "dog", "score": 0.9, "box": [0, 0, 10, 10]}]]
