"""Tests which frames share an epoch counter, and how loops, peeks and resumes change it."""

import copy
import gc
import pickle
import weakref
from functools import cache, partial, reduce
from itertools import islice
from operator import itemgetter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector
from feedframe.ops import InputError
from tests.support.frame_fixtures import add_noise_column, build_range_frame, read_epoch


def get_position(frame):
    return itemgetter("epoch", "position")(frame.state_dict())


def create_scaler(factor):
    return lambda x: x * factor


def scale_by_factor(x, factor):
    return x * factor


class Scaler:
    def __init__(self, factor):
        self.factors = [factor]

    def __call__(self, x):
        return x * self.factors[0]


@pytest.mark.parametrize(
    "build_frame",
    [
        lambda source, value: source.map(create_scaler(value), "x"),
        lambda source, value: source.map(partial(scale_by_factor, factor=value), "x"),
        lambda source, value: source.map(Scaler(value), "x"),
        lambda source, value: source.map(compose_functions([abs] * value), "x"),
        lambda source, value: source.map(partial(lambda x, config: x, config={"a": value}), "x"),
        lambda source, value: source.map(Scaler(value).__call__, "x"),
        lambda source, value: source.map(lambda x, factor=value: x * factor, "x"),
        lambda source, value: source.map((lambda x: x + 1) if value == 1 else (lambda x: x + 2), "x"),
        lambda source, value: source.filter({1: [1, 2], 2: [3, 4]}[value].__contains__, "x"),
        lambda source, value: source.sample(weights=[1] * 19 + [value]),
        lambda source, value: source.sample(weights=np.array([1] * 19 + [value])),
        lambda source, value: add_noise_column(source).select(name for name in ["x", "noise"][:value]),
        lambda source, value: source.split([0.5, 0.5])[value - 1],
        lambda source, value: source.shard(value, 3),
        lambda source, value: source.concat(build_range_frame(3).repeat(value)),
        lambda source, value: source.batch(4).take(value),
    ],
)
def test_a_rebuilt_pipeline_advances_and_one_with_another_argument_does_not(build_frame):
    source = build_range_frame(20).shuffle()
    for _ in range(2):
        list(build_frame(source, 1))
    assert get_position(build_frame(source, 1)) == (2, 0)
    assert get_position(build_frame(source, 2)) == (0, 0)


def test_equivalent_arguments_and_delivery_steps_share_a_pipeline():
    source = build_range_frame(6).shuffle()
    list(source.repeat(2).batch(2).copy_to_gpu("cpu"))
    list(source.options(workers=1).repeat(count=2).combine(2, 2))
    assert get_position(source.repeat(np.int64(2))) == (2, 0)


def test_captured_state_may_change_between_epochs():
    source, calls, model = build_range_frame(6).shuffle(), [], torch.nn.Linear(1, 1)

    def build_frame():
        return source.map(lambda x: calls.append((epoch, model)) or x, "x").map(Scaler(model.in_features), "x")

    for epoch in range(3):
        assert read_epoch(build_frame()) == read_epoch(source.epoch(epoch))
        model.weight.data += 1


def compose_functions(functions):
    return lambda x: reduce(lambda value, function: function(value), functions, x)


@pytest.mark.parametrize(
    "create_function", [create_scaler, Scaler, lambda value: partial(scale_by_factor, factor=value)]
)
def test_a_statement_that_captures_another_value_in_each_epoch_advances(create_function):
    source = build_range_frame(6).shuffle()
    for epoch in range(3):
        frame = source.map(create_function(epoch), "x", into="scaled").batch(2)
        assert read_epoch(frame) == read_epoch(source.epoch(epoch))


def test_a_captured_list_keeps_its_key_as_it_grows():
    source, calls = build_range_frame(6), []
    list(source.map(lambda x: calls.append(x) or x, "x"))
    assert get_position(source.map(lambda x: calls.append(x) or x, "x")) == (1, 0)


def test_a_source_holds_no_strong_reference_to_a_captured_model():
    def iterate_with_model(model):
        list(source.map(lambda x: model.in_features, "x"))
        return weakref.ref(model)

    source = build_range_frame(3)
    reference = iterate_with_model(torch.nn.Linear(1, 1))
    gc.collect()
    assert reference() is None


def test_a_function_may_capture_a_sparse_tensor():
    table = torch.eye(3).to_sparse()
    assert read_epoch(build_range_frame(3).map(lambda x: x + len(table), "x")) == [3, 4, 5]


def test_only_the_first_loop_resumes_within_the_epoch():
    train = build_range_frame(8).shuffle()
    feature_bank = train.select("x")
    train.load_state_dict(train.state_dict() | {"position": 5})
    next(iter(train.take(7)))
    assert [len(list(frame)) for frame in (train, feature_bank, train.repeat(1))] == [3, 8, 8]


def test_the_state_of_a_frame_that_was_only_sampled_is_ambiguous():
    frame = build_range_frame(8).shuffle()
    next(iter(frame))
    list(frame.select("x"))
    with pytest.raises(InputError, match="2 pipelines"):
        frame.state_dict()


def test_a_preview_iterator_does_not_rewind_shortened_epochs():
    frame = build_range_frame(20).shuffle()
    preview = iter(frame)
    next(preview)
    for epoch in (1, 2, 3):
        assert [row["x"] for row in islice(frame, 5)] == read_epoch(frame.epoch(epoch))[:5]
        next(preview)
    assert get_position(frame) == (3, 5)


def test_a_filter_that_selects_other_rows_is_another_pipeline():
    source, parts = build_range_frame(20).shuffle(), []
    for fold in range(2):
        parts.append(source.filter(lambda x: x % 2 == fold, "x"))  # noqa: B023
    list(parts[0])
    assert list(map(get_position, parts)) == [(1, 0), (0, 0)]


def test_set_epoch_propagates_from_each_input_to_a_concatenation():
    first, second = build_range_frame(3).shuffle(), build_range_frame(4).shuffle()
    second.set_epoch(2)
    assert get_position(first.concat(second)) == (2, 0)
    second.set_epoch(5)
    assert get_position(first.concat(second)) == (5, 0)
    assert get_position(first) == (0, 0)


def test_an_ambiguous_state_names_the_pipelines():
    source = build_range_frame(6).shuffle()
    list(source.take(2)), list(source.repeat(2)), list(source.epoch(4)), repr(source.head())
    with pytest.raises(InputError, match=r"2 pipelines.*frame\.take\(2\); frame\.repeat\(2\)"):
        source.state_dict()


def test_a_position_past_the_end_of_a_derived_pipeline_is_rejected():
    source = build_range_frame(20)
    source.load_state_dict(source.state_dict() | {"position": 10})
    with pytest.raises(InputError, match="after 10 rows"):
        list(source.take(5))


def test_an_iterator_takes_its_epoch_at_its_first_row():
    frame = build_range_frame(6).shuffle()
    iterator = iter(frame)
    frame.set_epoch(3)
    assert [row["x"] for row in iterator] == read_epoch(frame.epoch(3))


def test_a_loop_that_fails_before_its_first_row_advances_nothing():
    frame = build_range_frame(6).map(lambda x: 1 // 0, "x")
    with pytest.raises(InputError):
        list(frame)
    assert get_position(frame) == (0, 0)


def test_a_referenced_but_abandoned_iterator_does_not_determine_the_state():
    frame = build_range_frame(10).shuffle().batch(2)
    abandoned = iter(frame)
    next(abandoned)
    for epoch in (1, 2):
        for step, _ in enumerate(islice(frame, 3), 1):
            assert get_position(frame) == (epoch, 2 * step)
        assert get_position(frame) == (epoch, 6)


def test_a_complete_nested_loop_preserves_the_outer_position():
    frame = build_range_frame(6).shuffle().batch(2)
    for step, _ in enumerate(frame, 1):
        if step == 1:
            assert read_epoch(frame) == read_epoch(frame.epoch(1))
        assert get_position(frame) == ((0, 2 * step) if step < 3 else (2, 0))


def test_concurrent_loops_take_different_epochs():
    frame = build_range_frame(8).shuffle()
    for epoch in (0, 2):
        first, second = zip(*((a["x"], b["x"]) for a, b in zip(frame, frame, strict=True)), strict=True)
        assert [list(first), list(second)] == [read_epoch(frame.epoch(epoch + index)) for index in (0, 1)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda frame: pickle.loads(pickle.dumps(frame))])
def test_a_copy_inherits_the_state_and_advances_independently(duplicate):
    frame = build_range_frame(6).shuffle()
    for _ in islice(frame, 2):
        copied = duplicate(frame)
    assert get_position(copied) == (0, 2)
    assert read_epoch(copied) == read_epoch(frame.epoch(1))
    assert get_position(frame) == (0, 2)


ROW_COUNT = 8
BATCH_SIZE = 2
BUILDERS = {
    "": lambda source: source,
    "s": lambda source: source.shuffle(),
    "sa": lambda source: source.shuffle().map(lambda x: x, "x", into="a"),
    "sab": lambda source: source.shuffle().map(lambda x: x, "x", into="a").select("x"),
    "sc": lambda source: source.shuffle().map(lambda x: -x, "x", into="a"),
    "d": lambda source: source.map(lambda x: x, "x").shuffle(),
}
"""A pipeline derives from those whose names are prefixes of its own."""
NAMES = st.sampled_from(list(BUILDERS))
PEEKS = st.lists(st.none() | NAMES, min_size=2, max_size=ROW_COUNT // BATCH_SIZE + 1)
ACTIONS = (
    st.tuples(st.just("loop"), NAMES, PEEKS)
    | st.tuples(st.sampled_from(["iter", "index", "resume"]), NAMES, st.none())
    | st.tuples(st.just("set_epoch"), NAMES, st.integers(0, 5))
)


@cache
def get_order(name, epoch):
    return read_epoch(BUILDERS[name](build_range_frame(ROW_COUNT)).epoch(epoch))


class ReferenceModel:
    """A reference model: the next start position of each pipeline and, once iterated, its current position."""

    def __init__(self):
        self.starts, self.positions = dict.fromkeys(BUILDERS, (0, 0)), {}
        self.resume_tokens = {}
        """The pipelines that one loaded state updated share a token until one of them resumes from it."""

    def reset(self, ancestor, position):
        token = object()
        for name in BUILDERS:
            if name.startswith(ancestor):
                self.resume_tokens[name] = token
                self.starts[name] = position
                self.positions.pop(name, None)

    def record_batch(self, name, epoch, row_count):
        token = self.resume_tokens.pop(name, None)
        for other in (other for other in self.resume_tokens if self.resume_tokens[other] is token):
            self.starts[other] = (self.starts[other][0], 0)
        self.starts[name] = (epoch + 1, 0)
        self.positions[name] = (epoch, row_count) if row_count < ROW_COUNT else (epoch + 1, 0)

    def get_state(self, name):
        """Return the expected position of the pipeline `name`, or None if it is ambiguous."""
        iterated = [name] if name in self.positions else [key for key in self.positions if key.startswith(name)]
        if len(iterated) > 1:
            return None
        return self.positions[iterated[0]] if iterated else self.starts[name]


@settings(max_examples=150)
@given(st.lists(ACTIONS, max_size=10))
def test_interleaved_operations_follow_the_model(actions):
    source, model = DataFrame({"x": range(ROW_COUNT)}).options(workers=0), ReferenceModel()

    def build_frame(name):
        return BUILDERS[name](source).batch(BATCH_SIZE)

    def assert_batch(batch, name, epoch, row_count):
        assert batch["x"].tolist() == get_order(name, epoch)[row_count : row_count + BATCH_SIZE]

    def assert_states():
        for name in BUILDERS:
            if (expected := model.get_state(name)) is None:
                with pytest.raises(InputError):
                    build_frame(name).state_dict()
            else:
                assert get_position(build_frame(name)) == expected, name

    def run_loop(name, peeks):
        """Consume one batch per entry of `peeks`, which names a pipeline to iterate within that step."""
        epoch, row_count = model.starts[name]
        for peeked, batch in zip(peeks, build_frame(name), strict=False):
            assert_batch(batch, name, epoch, row_count)
            row_count += BATCH_SIZE
            model.record_batch(name, epoch, row_count)
            if peeked == name:
                assert_batch(next(iter(build_frame(name))), name, epoch + 1, 0)
            elif peeked is not None:
                run_loop(peeked, [None, None])
            assert_states()

    for action, name, argument in actions:
        if action == "loop":
            run_loop(name, argument)
        elif action == "iter":
            iter(build_frame(name))
        elif action == "index":
            assert_batch(build_frame(name)[0], name, model.starts[name][0], 0)
        elif action == "set_epoch":
            build_frame(name).set_epoch(argument)
            model.reset(name, (argument, 0))
        elif (state := model.get_state(name)) is not None:
            build_frame(name).load_state_dict(build_frame(name).state_dict())
            model.reset(name, state)
        assert_states()


def test_evaluation_scores_every_row_and_preserves_the_state(data):
    detector = Detector.load(data / "models/yolo-fastest-1.1.weights", device="cpu")
    frame = DataFrame.from_coco(data / "coco/instances_val2017.json").take(4)
    expected = detector.evaluate(frame).ap
    frame.load_state_dict(frame.state_dict() | {"position": 3})
    assert detector.evaluate(frame).ap == expected > 0
    assert get_position(frame) == (0, 3)
