"""Decorators that record each operation in the plan and derive its pipeline."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, cast

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Batching, Plan, Step, StepKind
from feedframe.dataframe.plan.node import collect_dependencies
from feedframe.dataframe.plan.planner import push_below_batch
from feedframe.dataframe.state.pipeline import Pipeline
from feedframe.ops.io.urls import redact_url


@dataclass(frozen=True, kw_only=True)
class BranchingStep(Step):
    """An operation that has branches appends this to its plan, and `with_step` fills in the other fields."""

    branches: tuple[tuple[Step, ...], ...]


class _RedactingRepr(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redact_url(text), level)


_SHORT_REPR = _RedactingRepr(maxstring=60, maxother=60)


def record_step[Operation: Callable[..., Any]](
    kind: StepKind, *, is_per_row: bool = False
) -> Callable[[Operation], Operation]:
    """Return a decorator that records an operation's call in the plan that it returns.

    With `is_per_row`, an operation that is called right after `batch` is applied before it.
    """

    def decorate(operation: Operation) -> Operation:
        recorded = _record_calls(operation, kind)
        return cast(Operation, _apply_before_batching(recorded) if is_per_row else recorded)

    return decorate


step = record_step(StepKind.TRANSFORM)
row_step = record_step(StepKind.TRANSFORM, is_per_row=True)


def _record_calls(operation: Callable[..., FrameBase], kind: StepKind) -> Callable[..., FrameBase]:
    signature = inspect.signature(operation)

    @functools.wraps(operation)
    def record(frame: FrameBase, *arguments: Any, **keywords: Any) -> FrameBase:
        # An iterator can be read only once, but its items identify the call too.
        arguments = tuple(map(_materialize, arguments))
        keywords = {name: _materialize(value) for name, value in keywords.items()}
        plan = operation(frame, *arguments, **keywords).plan
        keywords.pop("storage_options", None)  # Credentials are secret, and renewing them changes no pipeline or cache.
        call = describe_call(operation.__name__, *arguments, **keywords)
        bound_arguments = signature.bind(None, *arguments, **keywords)
        bound_arguments.apply_defaults()
        recorded_arguments = _replace_frames(arguments, lambda other: other.plan)
        return with_step(frame, kind, call, plan, bound_arguments.arguments, (*recorded_arguments, *keywords.items()))

    return record


def _apply_before_batching(operation: Callable[..., FrameBase]) -> Callable[..., FrameBase]:
    @functools.wraps(operation)
    def apply(frame: FrameBase, *arguments: Any, **keywords: Any) -> FrameBase:
        if not frame.plan.is_batched:
            return operation(frame, *arguments, **keywords)

        def apply_step(rows: Plan) -> Plan:
            nonlocal frame
            frame = apply(frame.with_plan(rows), *arguments, **keywords)  # The result has the step's pipeline.
            return frame.plan

        plan = push_below_batch(frame.plan, operation.__name__, apply_step)
        return frame.with_plan(plan)

    return apply


def create_batching(rows: Plan, operation: Callable[..., FrameBase], **keywords: Any) -> Batching:
    """Record that the step `operation` batched `rows`. Its `keywords` include `ragged`."""
    return Batching(rows, lambda plan: operation(FrameBase.from_plan(plan), **keywords).plan, keywords["ragged"])


def with_step[Frame: FrameBase](
    frame: Frame, kind: StepKind, call: str, plan: Plan, identity: Mapping[str, Any], arguments: tuple[Any, ...] = ()
) -> Frame:
    """Return the frame of `plan`, with the call that derived it from `frame` recorded.

    `identity` holds the values that distinguish the call from others of its name.
    """
    previous_plan = frame.plan
    previous_nodes = {column.node for column in previous_plan.columns.values()}
    new_nodes = tuple(column.node for column in plan.columns.values() if column.node not in previous_nodes)
    added_nodes = set(collect_dependencies(new_nodes)).difference(collect_dependencies(previous_nodes))
    is_random = plan.rng_names != previous_plan.rng_names or any(node.is_random for node in added_nodes)
    record = Step(call, new_nodes, is_random, arguments, kind)
    if len(plan.steps) > len(previous_plan.steps) and isinstance(plan.steps[-1], BranchingStep):
        record = replace(plan.steps[-1], **vars(record))
    plan = replace(
        plan,
        steps=(*previous_plan.steps, record),
        batching=None if plan.batching is previous_plan.batching else plan.batching,
        unbatched_row_count=previous_plan.total_row_count if plan.is_batched or plan.world_size > 1 else None,
    )
    return frame.with_plan(plan, None if kind is StepKind.DELIVERY else _derive_pipeline(frame, plan, identity))


def _derive_pipeline(frame: FrameBase, plan: Plan, identity: Mapping[str, Any]) -> Pipeline:
    other_parents: list[Pipeline] = []

    def describe_frame(other: FrameBase) -> list[Any]:
        """Identify `other` by the call that created its source, since that call may be repeated in each epoch."""
        other_parents.append(other.pipeline)
        return [other.plan.steps[0].call, other.plan.seed, other.plan.order.source_length, other.pipeline.key]

    values = {name: _replace_frames(value, describe_frame) for name, value in identity.items()}
    # The same `filter` can select other rows, and the same `shard` another rank's.
    values["rows"] = None if plan.order is frame.plan.order else plan.order.get_selection()
    key = frame.source_state.call_identities.compute_key(plan.steps[-1].name, values)
    return frame.pipeline.derive(key, plan.steps[-1].call, other_parents)


def _replace_frames(value: Any, convert: Callable[[FrameBase], Any]) -> Any:
    """Convert a frame, or the frames in nested sequences. Any other value is returned unchanged."""
    if isinstance(value, FrameBase):
        return convert(value)
    first_item = value
    while isinstance(first_item, list | tuple) and first_item:
        first_item = first_item[0]
    return [_replace_frames(item, convert) for item in value] if isinstance(first_item, FrameBase) else value


def _materialize(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterator) and not callable(value) else value


def describe_call(name: str, /, *arguments: Any, **keywords: Any) -> str:
    """Format the call as a string that is identical in every process."""
    keyword_texts = (f"{keyword}={_describe_argument(value)}" for keyword, value in keywords.items())
    return f"{name}({', '.join([*map(_describe_argument, arguments), *keyword_texts])})"


def _describe_argument(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _describe_argument(value.func)
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if value is None or isinstance(value, str | Real | tuple | list | dict | range):
        return _SHORT_REPR.repr(value)
    is_torch_constant = type(value).__module__ == "torch" and not hasattr(value, "shape")
    return str(value) if is_torch_constant else f"<{type(value).__name__}>"
