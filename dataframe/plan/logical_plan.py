"""The logical plan of a frame: a row order and a graph of lazily computed columns."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, Self

from feedframe.dataframe.plan.column import Column
from feedframe.dataframe.plan.node import Node, collect_dependencies
from feedframe.dataframe.plan.row_order import RowOrder
from feedframe.dataframe.values.annotations import Annotations
from feedframe.ops.counter_rng import derive_rng_key
from feedframe.ops.errors import InputError

LABEL_COLUMNS = ("label", "labels", "cls")
"""The conventional names of the columns whose values index the classes of a source."""


class ColumnError(InputError, KeyError):
    """Raised for a column name that the frame does not have."""

    __str__ = Exception.__str__  # KeyError.__str__ would quote the message.


class StepKind(Enum):
    TRANSFORM = auto()
    DELIVERY = auto()
    """Changes only how rows are delivered, so its result is the same pipeline."""
    CACHE = auto()
    HEAD = auto()
    SHARD = auto()
    SPLIT = auto()


@dataclass(frozen=True)
class Step:
    """The record of one method call on a frame."""

    call: str
    nodes: tuple[Node, ...] = ()
    is_random: bool = False
    """Whether it uses random values or a schedule, and so differs between epochs."""
    arguments: tuple[Any, ...] = ()
    """The call's arguments, with keywords as (name, value) pairs and frames replaced by their plans."""
    kind: StepKind = StepKind.TRANSFORM

    @property
    def name(self) -> str:
        return self.call.partition("(")[0]


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    prefetch: int | None = None
    on_error: Literal["raise", "skip", "omit"] = "raise"
    """Only exports use "omit", which is "skip" without replacement rows."""
    max_skips: int | None = None
    processes: int = 0


@dataclass(frozen=True)
class Batching:
    """The input and arguments of a `batch` call, so that a later per-row step can be inserted before it."""

    rows: "Plan"
    apply: Callable[["Plan"], "Plan"]
    ragged: tuple[str, ...]


def get_output_nodes(columns: Iterable[Column]) -> list[Node]:
    return [node for column in columns for node in (column.node, column.source_transform) if node]


@dataclass(frozen=True, eq=False)
class Plan:
    order: RowOrder
    columns: Mapping[str, Column]
    seed: int = 0
    steps: tuple[Step, ...] = ()
    rewrites: tuple[str, ...] = ()
    """Describes each rewrite that the planner applied."""
    rng_names: tuple[str, ...] = ()
    """The name from which each random step derives its RNG key."""
    rng_salt: int = 0
    """Makes random values differ between ranks after batching or mixing, which key rows by position."""
    options: Options = Options()
    source_id: object = field(default_factory=object)
    """Shared by the plans that derive from one source."""
    is_batched: bool = False
    batching: Batching | None = None
    classes: tuple[str, ...] | None = None
    annotations: Annotations | None = None
    world_size: int = 1
    detected_world_size: int | None = None
    """The detected world size at the `shard` call, or None if the call passed `world_size`."""
    global_rows_per_step: int = 1
    """The number of unbatched rows, summed over all ranks, that one loop step consumes."""
    unbatched_row_count: int | None = None
    """The row count before sharding and batching, or None if the plan has neither."""
    unsharded_row_count: int | None = None
    """The `total_row_count` at the first `shard` call, which is the same for every world size."""
    replaced_orders: Mapping[RowOrder, RowOrder] = field(default_factory=dict)
    """In a loop that resumes on another number of ranks, what replaces each order to which nodes refer."""

    def get_column(self, name: str) -> Column:
        if isinstance(name, str) and name in self.columns:
            return self.columns[name]
        close_matches = difflib.get_close_matches(str(name), self.columns, n=1)
        hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise ColumnError(f"no column {name!r}; the frame has {', '.join(map(repr, self.columns))}.{hint}")

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        for name in columns:
            if not isinstance(name, str):
                raise InputError(f"a column name must be a string, not {name!r}")
        return replace(self, columns={**self.columns, **columns})

    def with_classes(self, classes: tuple[str, ...] | None) -> Self:
        """Set the class names of a source, and those of its `LABEL_COLUMNS`."""
        return replace(self, classes=classes).with_column_classes(dict.fromkeys(LABEL_COLUMNS, classes))

    def with_column_classes(self, classes: Mapping[str, tuple[str, ...] | None]) -> Self:
        """Set the class names of the columns that `classes` lists and this plan has."""
        names = classes.keys() & self.columns.keys()
        return self.with_columns({name: replace(self.columns[name], classes=classes[name]) for name in names})

    def get_classes(self, *names: str) -> tuple[str, ...] | None:
        """Return the class names of the first of the columns `names` that has any, or else those of the plan."""
        return next(filter(None, (self.columns[name].classes for name in names if name in self.columns)), self.classes)

    def get_annotation_columns(self, image: str) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if column.image_column == image}

    def with_rng_key(self, name: str) -> tuple[Self, int]:
        """Register the random step `name`, and return the new plan and the step's RNG key.

        The key depends on `seed`, `rng_salt`, `name` and the number of earlier steps with that name.
        """
        key = derive_rng_key(self.seed, self.rng_salt, name, self.rng_names.count(name))
        return replace(self, rng_names=(*self.rng_names, name)), key

    @property
    def is_epoch_dependent(self) -> bool:
        nodes = collect_dependencies(column.node for column in self.columns.values())
        return self.order.is_epoch_dependent or any(node.is_random for node in nodes)

    @property
    def is_sharded(self) -> bool:
        return self.world_size > 1 or any(step.kind is StepKind.SHARD for step in self.steps)

    @property
    def total_row_count(self) -> int:
        return self.order.length if self.unbatched_row_count is None else self.unbatched_row_count
