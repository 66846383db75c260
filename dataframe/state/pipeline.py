"""The epoch counter of each pipeline. Frames built by the same calls from one source share a `Pipeline`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from feedframe.dataframe.state.call_identity import CallKey, compute_digest
from feedframe.dataframe.state.loop_progress import EpochPosition, LoopProgress, Skip
from feedframe.dataframe.state.profiler import Profile
from feedframe.dataframe.state.worker_epochs import WorkerEpochs
from feedframe.ops.errors import InputError

_MAX_LISTED_PIPELINES = 5


@dataclass(eq=False)
class Loop:
    """An iterator from which a row has been requested."""

    start: EpochPosition
    progress: LoopProgress
    is_for_statement: bool = False
    """Whether a `for` statement drives it. Such a loop is running for as long as it is open."""
    count_received: Callable[[int], int] = int
    """Maps the delivered step count to the count that the consumer has received, if a wrapper prefetches."""
    is_open: bool = True
    is_exhausted: bool = False
    outer: Loop | None = None
    """The pipeline's loop that was still open when this one started."""
    outer_step_count: int = 0
    """The `consumed_count` of `outer` when this loop started."""

    @property
    def position(self) -> EpochPosition:
        """The first position that the consumer has not received."""
        progress = self.progress
        step_count = self.count_received(progress.consumed_count)
        if step_count >= progress.length:
            return EpochPosition(self.start.epoch + 1)
        return max(self.start, self.start._replace(row_count=step_count * progress.global_rows_per_step))

    @property
    def step_count(self) -> int:
        return self.progress.consumed_count - self.start.row_count // self.progress.global_rows_per_step

    @property
    def is_partial(self) -> bool:
        return self.progress.consumed_count < self.progress.length

    @property
    def is_sample(self) -> bool:
        """Whether it was closed after at most one step, as by `next(iter(frame))`."""
        return not self.is_open and self.is_partial and self.step_count <= 1

    @property
    def is_nested(self) -> bool:
        """Whether it ran inside `outer`, rather than after an abandoned iterator that is still referenced."""
        if (outer := self.outer) is None:
            return False
        # One more row from an iterator that is several epochs old is a preview, not a running loop.
        is_recent = outer.is_for_statement or self.start.epoch <= outer.start.epoch + 1
        has_outer_continued = outer.progress.consumed_count - self.outer_step_count >= (1 if is_recent else 2)
        return self.is_sample or outer.is_exhausted or has_outer_continued

    @property
    def is_peek(self) -> bool:
        """Whether it consumes no epoch: it only sampled rows inside a running loop, or failed at once."""
        if self.is_sample and not self.step_count:
            return True
        if (outer := self.outer) is None or (self.is_open and outer.is_open):
            return False
        is_short_or_enclosed = self.step_count <= 1 or outer.is_for_statement or outer.is_exhausted
        return self.is_partial and self.is_nested and is_short_or_enclosed

    def get_outermost(self) -> Loop:
        if self.outer is None:
            return self
        is_inside_for = self.outer.is_for_statement and self.outer.is_open and not self.is_open
        return self.outer.get_outermost() if self.is_nested or is_inside_for else self


@dataclass(eq=False)
class _InitialPosition:
    """Shared by the pipelines that one `reset` updated. Only one of them may resume in the middle of the epoch."""

    position: EpochPosition
    resumed_loop: Loop | None = None

    def get_position(self) -> EpochPosition:
        is_resumed = self.resumed_loop is not None and not self.resumed_loop.is_sample
        return EpochPosition(self.position.epoch) if is_resumed else self.position

    def __reduce__(self) -> tuple[Any, ...]:
        return _InitialPosition, (self.get_position(),)


class Pipeline:
    """A vertex in the graph of the pipelines of one source. Each edge is one call."""

    def __init__(self, description: str = "", pinned_epoch: int | None = None) -> None:
        self.description, self.pinned_epoch = description, pinned_epoch
        self.key = b""
        """Identifies the calls that built this pipeline, independently of the source."""
        self.profile: Profile | None = None
        self._children: dict[bytes, Pipeline] = {}
        self._children_by_call_site: dict[bytes, Pipeline] = {}
        self._pinned: dict[int, Pipeline] = {}
        self._initial_position = _InitialPosition(EpochPosition(pinned_epoch or 0))
        """Set by the last `reset`, and inherited by pipelines that are derived later."""
        self._latest_loop: Loop | None = None
        self._loop_count = 0
        self._worker_epochs: WorkerEpochs | None = None

    def derive(self, key: CallKey, call: str, other_parents: Iterable[Pipeline] = ()) -> Pipeline:
        """Return the pipeline that results from the call identified by `key`, creating it if necessary."""
        parents = [self, *other_parents]
        child = self._children.get(key.exact) or self._find_rebuilt_child(key)
        if child is None:
            child = Pipeline(f"{self.description}.{call}", self.pinned_epoch)
            child.key, child.profile = compute_digest(self.key, key.exact), self.profile
            initial_positions = (parent._initial_position for parent in parents)
            child._initial_position = max(initial_positions, key=_InitialPosition.get_position)
        child = self._children.setdefault(key.exact, child)
        if key.call_site:
            self._children_by_call_site[key.call_site] = child
        for parent in parents[1:]:
            parent._children[b"%d:%b" % (id(self), key.exact)] = child
        return child

    def _find_rebuilt_child(self, key: CallKey) -> Pipeline | None:
        """Return the iterated pipeline from the same call site. Rebuilding it may capture different values."""
        child = self._children_by_call_site.get(key.call_site) if key.call_site else None
        return child if child and child.find_iterated() else None

    def pin(self, epoch: int) -> Pipeline:
        """Return the pipeline that always yields `epoch`. It shares no state with this one."""
        if epoch == self.pinned_epoch:
            return self
        pinned = Pipeline(f"{self.description}.epoch({epoch})", epoch)
        pinned.key = self.key
        return self._pinned.setdefault(epoch, pinned)

    def iterate_derived(self) -> Iterator[Pipeline]:
        """Yield this pipeline and all of its descendants, without duplicates."""
        pending, visited = [self], {self}
        while pending:
            pipeline = pending.pop()
            yield pipeline
            children = [child for child in dict.fromkeys(pipeline._children.values()) if child not in visited]
            visited.update(children)
            pending.extend(reversed(children))

    def reset(self, position: EpochPosition) -> None:
        """Make the next loop over this pipeline, and over each derived one, start at `position`."""
        if self.pinned_epoch not in (None, position.epoch):
            raise InputError(f"a frame pinned to epoch {self.pinned_epoch} cannot be set to epoch {position.epoch}")
        initial_position = _InitialPosition(position)
        for pipeline in self.iterate_derived():
            pipeline._initial_position = initial_position
            pipeline._latest_loop, pipeline._loop_count = None, 0
            if pipeline._worker_epochs:
                pipeline._worker_epochs.set_position(position)

    def apply_pin(self, position: EpochPosition) -> EpochPosition:
        return position if self.pinned_epoch is None else position._replace(epoch=self.pinned_epoch)

    def get_next_position(self) -> EpochPosition:
        """Return the position at which the next loop starts."""
        last_epoch = self._get_worker_epoch()
        if last_epoch is None:
            loop = self._latest_loop
            if loop is None:
                return self._initial_position.get_position()
            if loop.is_peek:
                return loop.start
            last_epoch = loop.start.epoch
        return self.apply_pin(EpochPosition(last_epoch + 1))

    def start_loop(self, loop: Loop) -> None:
        outer = self._get_current_loop()
        if outer and not outer.is_open:
            outer = outer.outer  # An earlier iterator may be resumed after a complete nested loop.
        if outer and outer.is_open:
            loop.outer, loop.outer_step_count = outer, outer.progress.consumed_count
        self._latest_loop = loop
        self._loop_count += 1
        if loop.start.is_mid_epoch:
            self._initial_position.resumed_loop = loop
        if self._worker_epochs:
            self._worker_epochs.set_position(EpochPosition(loop.start.epoch + 1))

    def close_loop(self, loop: Loop) -> None:
        loop.is_open = False
        latest_loop = self._latest_loop
        if self._worker_epochs and latest_loop and latest_loop.is_peek and self._get_worker_epoch() is None:
            self._worker_epochs.set_position(self.get_next_position())

    def get_worker_epochs(self) -> WorkerEpochs:
        self._worker_epochs = self._worker_epochs or WorkerEpochs(self.get_next_position())
        return self._worker_epochs

    def find_iterated(self) -> list[Pipeline]:
        """Return this pipeline if it was iterated since its last reset, or else its iterated descendants."""
        loop = self._latest_loop
        # One sampled batch does not show that this frame, rather than a derived one, feeds the training loop.
        is_only_sampled = loop and self._loop_count == 1 and loop.is_sample and not loop.is_for_statement
        if self._is_iterated and not is_only_sampled:
            return [self]
        return [pipeline for pipeline in self.iterate_derived() if pipeline._is_iterated]

    def get_skips(self) -> list[Skip]:
        loop = self._get_current_loop()
        return loop.progress.skipped if loop else []

    def get_resume_position(self) -> EpochPosition:
        """Return the first position that the consumer has not received."""
        iterated = self.find_iterated() or [self]
        if len(iterated) > 1:
            calls = (item.description.removeprefix(self.description) for item in iterated[:_MAX_LISTED_PIPELINES])
            names = "; ".join(f"frame{call}" for call in calls)
            raise InputError(
                f"state_dict() is ambiguous: {len(iterated)} pipelines derived from this frame have been "
                f"iterated ({names}). Call it on the frame that the training loop iterates"
            )
        (pipeline,) = iterated
        if pipeline._get_worker_epoch() is not None:
            raise InputError(
                "state_dict() cannot determine the position of a DataLoader with workers. Iterate the frame "
                "directly, or save the epoch number and resume with set_epoch"
            )
        loop = pipeline._get_current_loop()
        if loop is None:
            return pipeline.get_next_position()
        # Complete loops that were nested in this one have consumed the epochs after it.
        is_complete = loop.position.epoch > loop.start.epoch
        return max(loop.position, pipeline.get_next_position()) if is_complete else loop.position

    def __getstate__(self) -> dict[str, Any]:
        """A copy continues from the same position, without the running loops and the shared memory."""
        state = vars(self) | {"profile": None, "_worker_epochs": None}
        if self._get_worker_epoch() is not None:
            state |= {"_latest_loop": None, "_initial_position": _InitialPosition(self.get_next_position())}
        elif loop := self._get_current_loop():
            progress = replace(loop.progress, consumed_count=loop.count_received(loop.progress.consumed_count))
            state["_latest_loop"] = Loop(loop.start, progress, is_open=False)
        return state

    @property
    def _is_iterated(self) -> bool:
        return self._latest_loop is not None or self._get_worker_epoch() is not None

    def _get_current_loop(self) -> Loop | None:
        return self._latest_loop and self._latest_loop.get_outermost()

    def _get_worker_epoch(self) -> int | None:
        return self._worker_epochs.get_started_epoch() if self._worker_epochs else None
