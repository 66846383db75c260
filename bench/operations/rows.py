"""Row and column steps: from a table of numbers in memory, through the step, to the last batch of tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import torch

from bench.operations.case import (
    CLASS_COUNT,
    BenchmarkCase,
    BenchmarkInputs,
    CaseTable,
    consume_batches,
    describe_epoch,
)
from feedframe.dataframe import DataFrame

BATCH_SIZE = 256
HAS_NO_TARGET = True
"""Slicing a pandas table does far less than a loop over a frame, so these times are only recorded."""
CLASS_WEIGHTS = pd.DataFrame({"label": range(CLASS_COUNT), "weight": np.linspace(0, 1, CLASS_COUNT)})


def _halve_value(x: Any) -> Any:
    return x / 2


def _compute_sum(values: Any) -> Any:
    """A Python function, which is what `reduce` takes. Pandas' built-in sum is much faster."""
    return sum(values)


def _is_even(label: Any) -> Any:
    return label % 2 == 0


STEPS: dict[str, tuple[Callable[[DataFrame], DataFrame], Callable[[Any], Any]]] = {
    "batch of numbers": (lambda frame: frame, lambda table: table),
    "shuffle": (lambda frame: frame.shuffle(), lambda table: table.sample(frac=1)),
    "filter": (lambda frame: frame.filter(_is_even, "label"), lambda table: table[table["label"].map(_is_even)]),
    "filter, batched": (
        lambda frame: frame.filter(_is_even, "label", batched=True),
        lambda table: table[_is_even(table["label"])],
    ),
    "take": (lambda frame: frame.take(len(frame) // 2), lambda table: table.head(len(table) // 2)),
    "frame[a:b]": (lambda frame: frame[len(frame) // 2 :], lambda table: table.iloc[len(table) // 2 :]),
    "frame[indices]": (
        lambda frame: frame[np.arange(len(frame))[::-3]],
        lambda table: table.iloc[np.arange(len(table))[::-3]],
    ),
    "sort": (lambda frame: frame.sort("label"), lambda table: table.sort_values("label", kind="stable")),
    "join": (lambda frame: frame.join(CLASS_WEIGHTS, "label"), lambda table: table.merge(CLASS_WEIGHTS, on="label")),
    "split": (lambda frame: frame.split([0.8, 0.2])[0], lambda table: _drop_held_out(table, table.sample(frac=0.2))),
    "split, stratified": (
        lambda frame: frame.split([0.8, 0.2], stratify="label")[0],
        lambda table: _drop_held_out(table, table.groupby("label").sample(frac=0.2)),
    ),
    "sample, weighted": (
        lambda frame: frame.sample(weights="x"),
        lambda table: table.sample(frac=1, weights="x", replace=True),
    ),
    "sample, balanced": (
        lambda frame: frame.sample(balance="label"),
        lambda table: table.sample(frac=1, weights=1 / table.groupby("label")["x"].transform("size"), replace=True),
    ),
    "concat": (lambda frame: frame.concat(frame), lambda table: pd.concat([table, table])),
    "repeat": (lambda frame: frame.repeat(3), lambda table: pd.concat([table] * 3)),
    "shard": (lambda frame: frame.shard(0, 2), lambda table: table.iloc[::2]),
    "map": (lambda frame: frame.map(_halve_value, "x"), lambda table: table.assign(x=table["x"].map(_halve_value))),
    "map, batched": (
        lambda frame: frame.map(_halve_value, "x", batched=True),
        lambda table: table.assign(x=_halve_value(table["x"])),
    ),
    "select": (lambda frame: frame.select("x"), lambda table: table[["x"]]),
    "drop": (lambda frame: frame.drop("label"), lambda table: table.drop(columns="label")),
    "rename": (lambda frame: frame.rename(label="y"), lambda table: table.rename(columns={"label": "y"})),
    "reduce": (
        lambda frame: frame.reduce(_compute_sum, CLASS_COUNT),
        lambda table: table.groupby(np.arange(len(table)) // CLASS_COUNT).agg(_compute_sum),
    ),
}


def create_cases(inputs: BenchmarkInputs) -> CaseTable:
    def create_case(
        candidate: Any, baseline: Any, columns: tuple[str, str] = ("x", "label"), output_column: str = "x"
    ) -> BenchmarkCase:
        table = inputs.table[list(columns)]
        source = DataFrame.from_arrow(table)
        return BenchmarkCase(
            lambda: consume_batches(candidate(source).batch(BATCH_SIZE), output_column),
            {"pandas": lambda: consume_batches(_iterate_batches(baseline(table)), output_column)},
            describe_epoch,
        )

    def create_lookup_case(candidate: Any, baseline: Any) -> BenchmarkCase:
        return BenchmarkCase(
            partial(candidate, DataFrame.from_arrow(inputs.table)), {"pandas": partial(baseline, inputs.table)}
        )

    return {name: partial(create_case, *implementations) for name, implementations in STEPS.items()} | {
        "encode": lambda: create_case(
            lambda frame: frame.encode("name"),
            lambda table: table.assign(name=pd.factorize(table["name"], sort=True)[0]),
            ("x", "name"),
            "name",
        ),
        "frame[i]": lambda: create_lookup_case(lambda frame: frame[7]["x"], lambda table: table.iloc[7]["x"]),
        "value_counts": lambda: create_lookup_case(
            lambda frame: frame.value_counts("name").column("count"), lambda table: table["name"].value_counts()
        ),
        "to_arrow": lambda: create_lookup_case(
            lambda frame: frame.to_arrow()["x"], lambda table: pa.table(table.copy())["x"]
        ),
        "to_pandas": lambda: create_lookup_case(lambda frame: frame.to_pandas()["x"], lambda table: table.copy()["x"]),
        "column": lambda: create_lookup_case(
            lambda frame: frame.column("x"), lambda table: table["x"].to_numpy(copy=True)
        ),
    }


def _drop_held_out(table: Any, held_out: Any) -> Any:
    return table.drop(held_out.index)


def _iterate_batches(table: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Copies, since a batch belongs to the caller."""
    columns = {name: table[name].to_numpy() for name in table}
    for start in range(0, len(table), BATCH_SIZE):
        yield {name: torch.from_numpy(values[start : start + BATCH_SIZE].copy()) for name, values in columns.items()}
