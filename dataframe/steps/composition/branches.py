"""Calls and validates branches: functions from frame to frame that another step receives as arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from feedframe.dataframe.plan.frame_base import FrameBase
from feedframe.dataframe.plan.logical_plan import Plan, Step, StepKind
from feedframe.dataframe.plan.step_recording import BranchingStep
from feedframe.dataframe.state.pipeline import Pipeline
from feedframe.ops.errors import InputError

type Branch[Frame] = Callable[[Frame], Frame]


def build_branch_plans(frame: FrameBase, operation: str, branches: Sequence[Any]) -> tuple[Plan, list[Plan]]:
    """Return the plan of `frame` with the steps and RNG names of `branches` recorded, and the plan of each branch."""
    if not branches:
        raise InputError(f"{operation} needs at least one branch")
    plan, results = frame.plan, []
    for index, branch in enumerate(branches):
        subject = f"branch {index} of {operation}"
        if not callable(branch):
            raise InputError(
                f"{subject} must be a function from frame to frame, as in lambda frame: frame.random_flip('image'), "
                f"but is {branch!r:.60}"
            )
        # The marker identifies the frames that derive from this argument.
        marker, marker_index = Step(operation), len(plan.steps)
        result = branch(frame.with_plan(replace(plan, steps=(*plan.steps, marker)), Pipeline()))
        if not isinstance(result, FrameBase):
            raise InputError(f"{subject} must return a frame, not {type(result).__name__}")
        if not any(step is marker for step in result.plan.steps):
            raise InputError(f"{subject} must apply its steps to the frame that it receives, but used another frame")
        results.append(replace(result.plan, steps=result.plan.steps[marker_index + 1 :]))
        _require_column_steps(subject, operation, plan, results[-1])
        plan = replace(plan, rng_names=result.plan.rng_names)  # Equal branches draw independent values.
    record = BranchingStep(operation, branches=tuple(result.steps for result in results))
    return replace(plan, steps=(*plan.steps, record)), results


def _require_column_steps(subject: str, operation: str, plan: Plan, result: Plan) -> None:
    if result.order is not plan.order:
        names = ", ".join(step.name for step in result.steps)
        raise InputError(
            f"{subject} ({names}) changes the rows or their order, but a branch may only compute columns. Call steps "
            f"such as filter, shuffle, mosaic and batch before or after {operation}; the mixing steps have their own p="
        )
    if result.options != plan.options:
        raise InputError(f"{subject} calls options, which applies to all rows; call it outside {operation}")
    for step in result.steps:
        if step.kind is not StepKind.TRANSFORM:
            raise InputError(f"{subject} calls {step.name}, which applies to all rows; call it outside {operation}")
