"""The base class of `DataFrame`: an immutable plan, and references to its mutable iteration state."""

from dataclasses import dataclass, field
from typing import Self

from feedframe.dataframe.plan.logical_plan import Plan
from feedframe.dataframe.state.call_identity import CallIdentities
from feedframe.dataframe.state.pipeline import Pipeline
from feedframe.ops.runtime.memory import BufferPool


@dataclass(frozen=True, eq=False)
class SourceState:
    """Shared by every frame that derives from one source."""

    buffers: BufferPool = field(default_factory=BufferPool)
    """Retained after a complete epoch, so that the next one reuses the memory."""
    call_identities: CallIdentities = field(default_factory=CallIdentities)


class FrameBase:
    plan: Plan
    pipeline: Pipeline
    """Holds the epoch counter."""
    source_state: SourceState

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Create the frame of a new source, at epoch 0."""
        frame = object.__new__(cls)
        frame._initialize(plan)
        return frame

    def with_plan(self, plan: Plan, pipeline: Pipeline | None = None) -> Self:
        """Create a frame of the same source and, by default, the same pipeline."""
        frame = object.__new__(type(self))
        frame.plan, frame.pipeline, frame.source_state = plan, pipeline or self.pipeline, self.source_state
        return frame

    def _initialize(self, plan: Plan) -> None:
        self.plan, self.pipeline, self.source_state = plan, Pipeline(), SourceState()

    @property
    def next_epoch(self) -> int:
        return self.pipeline.get_next_position().epoch

    @property
    def columns(self) -> list[str]:
        """The column names, in order."""
        return list(self.plan.columns)

    @property
    def classes(self) -> list[str] | None:
        """The class names, indexed by label, or None if the frame has no classes."""
        return None if self.plan.classes is None else list(self.plan.classes)
