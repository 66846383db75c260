"""Assertions that a pipeline resumes exactly."""

import json

import torch


def assert_rows_equal(actual, expected):
    assert len(actual) == len(expected)
    torch.testing.assert_close(list(map(dict, actual)), list(map(dict, expected)), rtol=0, atol=0)


def assert_resumes_from_every_step(build_frame, add_steps=lambda frame: frame, epoch_count=2):
    """`build_frame` creates a new numeric frame, as a new process would. `add_steps` is applied before each loop."""
    frame = build_frame()
    states, expected_batches = [frame.state_dict()], []
    for _ in range(epoch_count):
        for batch in add_steps(frame):
            expected_batches.append(batch)
            states.append(json.loads(json.dumps(frame.state_dict())))
    for step_count, state in enumerate(states):
        resumed = build_frame()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert_rows_equal(
            [batch for _ in range(state["epoch"], epoch_count) for batch in add_steps(resumed)],
            expected_batches[step_count:],
        )
