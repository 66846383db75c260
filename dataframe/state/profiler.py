"""Measures the time of each stage of a frame, and the time that its consumer is blocked."""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedframe.ops.codecs.image_decoder import ImageFile
from feedframe.ops.image.recipe import Recipe

_BOTTLENECK_WAIT_FRACTION = 0.02


class Profile:
    """The time of each stage and the consumer's wait time. Print it for a summary, or read its attributes."""

    def __init__(self) -> None:
        self.steps = 0
        """The number of rows or batches that the consumer received."""
        self.seconds = 0.0
        """The total duration of the loops."""
        self.waited = 0.0
        """The part of `seconds` that the consumer spent waiting for data."""
        self.first_wait = 0.0
        """The part of `waited` that was spent on the first step of each loop, before any prefetching."""
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._lock = threading.Lock()
        self._thread_state = threading.local()

    @property
    def stages(self) -> dict[str, float]:
        """The seconds in each stage, summed over threads, longest first."""
        with self._lock:
            return dict(sorted(self._stages.items(), key=lambda item: -item[1]))

    @property
    def waiting_share(self) -> float:
        """The fraction of `seconds` that the consumer spent waiting for data."""
        return self.waited / self.seconds if self.seconds else 0.0

    @property
    def current_stage(self) -> str | None:
        return getattr(self._thread_state, "stage", None)

    def call_timed[Result](self, stage: str | None, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` and add its duration, excluding nested stages, to `stage`. None records nothing."""
        outer_stage = self._switch_stage(stage)
        try:
            return function(*arguments)
        finally:
            self._switch_stage(outer_stage)

    def add_stage_seconds(self, stage_seconds: dict[str, float]) -> None:
        """Add the `stages` of a worker process."""
        with self._lock:
            for stage, seconds in stage_seconds.items():
                self._stages[stage] += seconds

    def _switch_stage(self, stage: str | None) -> str | None:
        previous_stage, now = self.current_stage, perf_counter()
        if previous_stage is not None:
            with self._lock:
                self._stages[previous_stage] += now - self._thread_state.start_time
        self._thread_state.stage, self._thread_state.start_time = stage, now
        return previous_stage

    def with_timed_decoding(self, recipe: Recipe) -> Recipe:
        """Wrap the files of `recipe`, so that decoding is timed apart from the stage that triggers it."""
        sources = recipe.sources.copy()
        for index, source in enumerate(sources.flat):
            if isinstance(source, ImageFile):
                sources.flat[index] = _TimedFile(source, self)
        return replace(recipe, sources=sources)

    def measure_iteration[Result](self, items: Generator[Result]) -> Iterator[Result]:
        """Yield `items`, and record the time that the consumer waits for each."""
        request_time, initial_step_count = perf_counter(), self.steps
        with closing(items):
            for item in items:
                delivery_time = perf_counter()
                wait_seconds = delivery_time - request_time
                self.first_wait += wait_seconds if self.steps == initial_step_count else 0
                self.waited += wait_seconds
                self.seconds += wait_seconds
                self.steps += 1
                try:
                    yield item
                finally:
                    request_time = perf_counter()
                    self.seconds += request_time - delivery_time

    def __repr__(self) -> str:
        stages = self.stages
        total, width = sum(stages.values()) or 1.0, max(map(len, stages), default=0)
        is_bottleneck = self.waited - self.first_wait > _BOTTLENECK_WAIT_FRACTION * (self.seconds - self.first_wait)
        table = "".join(f"  {name:<{width}} {time:9.3f} s {time / total:5.0%}\n" for name, time in stages.items())
        return (
            f"{self.steps:,} steps in {self.seconds:.3f} s. Time by stage, summed over threads:\n{table}"
            f"The consumer waited {self.waited:.3f} s, {self.waiting_share:.0%} of the time ({self.first_wait:.3f} s "
            f"of it at the start): the frame is {'' if is_bottleneck else 'not '}the bottleneck."
        )


class _TimedFile:
    def __init__(self, file: ImageFile, profile: Profile) -> None:
        self._file, self._profile = file, profile

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def decode_pixels(self, *arguments: Any, **keywords: Any) -> Any:
        return self._profile.call_timed("decode", lambda: self._file.decode_pixels(*arguments, **keywords))
