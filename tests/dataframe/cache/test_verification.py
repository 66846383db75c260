"""A cache detects changes in user code, and rejects a random source."""

import gc
import importlib
import itertools
import os
import pickle
import sys

import numpy as np
import pytest

from feedframe.dataframe import DataFrame, RowError
from feedframe.dataframe.cache import dependencies, fingerprint
from feedframe.ops.errors import InputError

ROW_COUNT = 40
LEVEL_VARIABLE = "FEEDFRAME_TEST_LEVEL"


def create_source():
    return DataFrame({"image": np.zeros((ROW_COUNT, 4, 4, 3), np.uint8), "index": range(ROW_COUNT)})


def get_levels(frame):
    return [level for row in frame for level in np.asarray(row["image"])[..., 0, 0, 0].reshape(-1).tolist()]


class LevelDataset:
    """Its pixels depend on the environment, which no fingerprint covers."""

    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        return np.full((4, 4, 3), int(os.environ[LEVEL_VARIABLE]), np.uint8)


def fill_with_level(image):
    return np.full_like(image, int(os.environ[LEVEL_VARIABLE]))


@pytest.fixture
def set_level(monkeypatch):
    gc.collect()  # Release the in-memory caches of earlier tests.
    monkeypatch.setenv(LEVEL_VARIABLE, "10")
    return lambda level: monkeypatch.setenv(LEVEL_VARIABLE, str(level))


@pytest.fixture
def computed_levels(monkeypatch):
    """The level of each image that has been computed."""
    levels, create_array = [], np.full_like
    monkeypatch.setattr(np, "full_like", lambda image, level: levels.append(level) or create_array(image, level))
    return levels


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "read_levels",
    [
        get_levels,
        lambda frame: get_levels(frame.batch(2).options(workers=3)),
        lambda frame: get_levels(frame.concat(frame).take(ROW_COUNT)),
        lambda frame: get_levels(pickle.loads(pickle.dumps(frame))),
        lambda frame: get_levels(frame[index] for index in range(ROW_COUNT)),
        lambda frame: frame.column("image")[:, 0, 0, 0].tolist(),
    ],
    ids=["rows", "batches", "concat", "pickled", "index", "column"],
)
def test_change_outside_fingerprint_invalidates_cache(set_level, tmp_path, on_disk, read_levels):
    for frame in create_source().map(fill_with_level, "image"), DataFrame.from_dataset(LevelDataset()):
        cached = frame.cache("image", tmp_path if on_disk else None, version=1)
        for level in 10, 10, 200, 200, 10:
            set_level(level)
            assert read_levels(cached) == [level] * ROW_COUNT
    assert len(list(tmp_path.iterdir())) == 2 * on_disk


@pytest.mark.parametrize("on_disk", [False, True])
def test_iteration_over_replaced_cache_recomputes_four_rows(set_level, computed_levels, tmp_path, on_disk):
    cached = create_source().map(fill_with_level, "image").cache("image", tmp_path if on_disk else None)
    get_levels(cached)
    set_level(200)
    get_levels(cached)
    computed_levels.clear()
    assert get_levels(cached) == [200] * ROW_COUNT
    assert len(computed_levels) == 4
    assert get_levels([cached[7]]) == [200]
    assert len(computed_levels) == 5


def test_miss_does_not_write_to_stale_cache(set_level):
    cached = create_source().map(fill_with_level, "image").cache("image")
    assert get_levels([cached[39]]) == [10]
    set_level(200)
    assert get_levels(cached.take(30)) == [200] * 30
    assert get_levels(cached) == [200] * ROW_COUNT


def test_active_iterator_keeps_its_pixels_when_cache_is_replaced(set_level, tmp_path):
    cached = create_source().map(fill_with_level, "image").cache("image", tmp_path)
    get_levels(cached)
    first_row = next(rows := iter(cached.options(workers=0)))
    set_level(200)
    assert get_levels(cached) == [200] * ROW_COUNT
    assert get_levels([first_row, *rows]) == [10] * ROW_COUNT


def test_failing_function_raises_and_retains_cache(set_level, computed_levels, tmp_path):
    cached = create_source().map(fill_with_level, "image").cache("image", tmp_path)
    get_levels(cached)
    set_level("not a number")
    with pytest.raises(RowError, match="row 0: ValueError"):
        get_levels(cached.options(workers=0))
    set_level(10)
    computed_levels.clear()
    assert get_levels(cached) == [10] * ROW_COUNT
    assert len(computed_levels) == 4


def test_cache_call_rejects_random_function(tmp_path):
    rng = np.random.default_rng(0)
    frame = create_source().map(lambda image: image + np.uint8(rng.random() < 0.5), "image")
    with pytest.raises(InputError, match=r"gave different pixels.*after cache"):
        frame.cache("image", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_next_iteration_rejects_function_that_becomes_random(on_error):
    levels = [itertools.repeat(0)]
    frame = create_source().map(lambda image: image + np.uint8(next(levels[0])), "image")
    cached = frame.cache("image").options(on_error=on_error)
    assert get_levels(cached) == [0] * ROW_COUNT
    levels[0] = itertools.cycle([1, 2])
    with pytest.raises(InputError, match="gave different pixels"):
        get_levels(cached)


def test_failing_rows_can_be_skipped():
    frame = create_source().map(lambda image, index: image + np.uint8(1 // int(index > 0)), "image", "index")
    cached = frame.cache("image").options(on_error="skip")
    assert [get_levels(cached) for _ in range(2)] == [[1] * ROW_COUNT] * 2


# Only row 17 depends on LEVEL, so a sample of rows does not detect the edit.
STEP_MODULE = """
import functools
import numpy as np

@functools.lru_cache
def get_cached_level():
    return LEVEL

class Step:
    @functools.cached_property
    def level(self):
        return LEVEL

    def __call__(self, image, index):
        return image + np.uint8(self.level * (index == 17))

class MethodStep:
    @functools.cache
    def get_level(self):
        return LEVEL

    def __call__(self, image, index):
        return image + np.uint8(self.get_level() * (index == 17))

def use_lru_cache(image, index):
    return image + np.uint8(get_cached_level() * (index == 17))

def use_absolute_import(image, index):
    from cache_steps.levels import level
    return image + np.uint8(level * (index == 17))

def use_relative_import(image, index):
    from . import levels
    return image + np.uint8(levels.level * (index == 17))

functions = [Step(), MethodStep(), use_lru_cache, use_absolute_import, use_relative_import]
"""


@pytest.fixture
def load_functions(tmp_path, monkeypatch):
    (package_directory := tmp_path / "cache_steps").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in "cache_steps", "cache_steps.levels":
            sys.modules.pop(name, None)

    def load_with_level(level):
        (package_directory / "__init__.py").write_text(STEP_MODULE.replace("LEVEL", str(level)))
        (package_directory / "levels.py").write_text(f"level = {level}")
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("cache_steps").functions

    yield load_with_level
    unload_modules()


def cache_function(function, directory):
    return create_source().map(function, "image", "index").cache("image", directory)


def test_fingerprint_covers_decorated_helpers_and_local_imports(load_functions, tmp_path):
    for level in 10, 200, 10:
        frames = [cache_function(function, tmp_path / "cache") for function in load_functions(level)]
        assert [get_levels(frame)[17] for frame in frames] == [level] * 5
    assert len(list((tmp_path / "cache").iterdir())) == 10


def test_file_named_by_direct_digest_is_reused(load_functions, tmp_path, monkeypatch):
    def fill_caches():
        for frame in [cache_function(function, tmp_path / "cache") for function in load_functions(10)]:
            get_levels(frame)
        return {path.stat().st_ino: path.name for path in (tmp_path / "cache").iterdir()}

    with monkeypatch.context() as patch:
        patch.setattr(dependencies, "compute_digests", lambda value: (fingerprint.compute_fingerprint(value),) * 2)
        old_names = fill_caches()
    new_names = fill_caches()
    assert len(old_names) == 5
    assert new_names.keys() == old_names.keys()
    assert not set(new_names.values()) & set(old_names.values())


def test_file_names_match_version_0_1_0(tmp_path):
    """A dataset's digest includes the qualified name and the closure of the function that reads it."""
    DataFrame({"path": ["first", "second"]}).read_image("path").cache("image", tmp_path, 32, version=1)
    DataFrame.from_dataset([1, 2], columns="image").cache("image", tmp_path, 32, version=1)
    assert {path.name for path in tmp_path.iterdir()} == {
        "v1-55d2c75c6c958fe7e29574c606941b09.ffcache",
        "v1-280510b4dc2e64985948222cef8d6807.ffcache",
    }
