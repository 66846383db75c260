import numpy as np

from feedframe.dataframe import DataFrame
from feedframe.dataframe.plan.planner import build_execution_plan


def create_frame():
    return DataFrame({"image": np.zeros((4, 8, 8, 3), np.uint8)})


def test_explain_lists_rewrites_in_order():
    frame = create_frame().map(np.flipud, "image").cache("image").batch(2).random_flip("image")
    assert "Rewrites: map(flipud) replaced by cache, random_flip moved before batch" in frame.explain()


def test_explain_omits_rewrites_if_there_are_none():
    assert "Rewrites" not in create_frame().random_flip("image").batch(2).explain()


def test_only_a_loop_over_consecutive_batches_has_spans():
    plan = create_frame().random_flip("image").batch(2).plan
    assert build_execution_plan(plan).spanned_nodes == {plan.columns["image"].node}
    assert not build_execution_plan(plan, stride=2).spanned_nodes


def test_coalesced_batches_keep_their_rows_when_the_short_batch_is_not_last():
    batches = [batch["x"].tolist() for batch in DataFrame({"x": range(29)}, seed=1).batch(3).shuffle()]
    assert batches[-1] != [27, 28]
    assert sorted(batches) == [list(range(start, min(start + 3, 29))) for start in range(0, 29, 3)]
