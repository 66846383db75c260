"""Seeded property tests of the parsers: files round-trip, and corrupt input is either read or rejected."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame
from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.formats.convolution_parameters import to_stored_arrays
from feedframe.detector.models.loader import Model, load_model
from feedframe.detector.models.writer import save_model
from tests.detector.backends.test_random_networks import generate_layer_weights, generate_random_cfg
from tests.support import fuzzing
from tests.support.dataset_files import format_voc_annotation, write_files, write_yolo_dataset

corners = st.tuples(st.integers(0, 49), st.integers(0, 24), st.integers(50, 100), st.integers(25, 50))
objects = st.lists(st.tuples(st.integers(0, 1), corners), min_size=1, max_size=5)


@pytest.mark.filterwarnings("ignore:::PIL.*")
@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_corrupt_file_is_read_or_rejected(tmp_path, monkeypatch, name):
    if name.endswith(".zip"):
        monkeypatch.setenv("FEEDFRAME_CACHE", str(tmp_path / "cache"))
    assert list(fuzzing.find_crashes(tmp_path, name, round_count=30)) == []


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("suffix", [".weights", ".gguf"])
def test_random_model_round_trips_exactly(tmp_path, seed, suffix):
    network, rng = parse_cfg(generate_random_cfg(random.Random(seed)), "random"), np.random.default_rng(seed)
    weights = {index: generate_layer_weights(network, index, rng) for index in network.convolutions}
    path, *_ = save_model(Model(network, weights, ("고양이 #1",), "stretch"), tmp_path / f"model{suffix}")
    loaded = load_model(path)
    assert (loaded.network, loaded.names, loaded.resize_mode) == (network, ("고양이 #1",), "stretch")
    for index, layer in weights.items():
        np.testing.assert_equal(to_stored_arrays(loaded.weights[index]), to_stored_arrays(layer))


@given(objects, st.sampled_from([" ", "\t", "  "]), st.sampled_from(["\n", "\r\n", "\r", " \n\n"]))
def test_yolo_reader_accepts_any_whitespace(tmp_path_factory, objects, separator, line_ending):
    rows = [
        (label, (left + right) / 200, (top + bottom) / 100, (right - left) / 100, (bottom - top) / 50)
        for label, (left, top, right, bottom) in objects
    ]
    text = line_ending.join(separator.join(map(str, row)) for row in rows)
    row = DataFrame.from_annotations(write_yolo_dataset(tmp_path_factory.mktemp("set"), text))[0]
    assert row["labels"].tolist() == [label for label, _ in objects]
    np.testing.assert_allclose(row["boxes"], [box for _, box in objects], atol=1e-4)


@given(objects)
def test_boxes_round_trip_through_voc_yolo_and_coco(tmp_path_factory, objects):
    named_objects = [(("no", "007")[label], box) for label, box in objects]
    root = write_files(
        tmp_path_factory.mktemp("set"), {"voc/a.xml": format_voc_annotation(*named_objects), "voc/a.jpg": None}
    )
    DataFrame.from_annotations(root / "voc").to_yolo(root / "yolo")
    DataFrame.from_annotations(root / "yolo").to_coco(root / "coco.json")
    frame = DataFrame.from_coco(root / "coco.json")
    assert [frame.classes[label] for label in frame[0]["labels"]] == [name for name, _ in named_objects]
    np.testing.assert_allclose(frame[0]["boxes"], [box for _, box in named_objects], atol=1e-4)
