"""The hyperparameters of a training run. The field names are keys of run.json."""

from dataclasses import dataclass

from feedframe.dataframe.steps.images.parameters import require_number
from feedframe.ops.validation import require_integer


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int = 30
    batch_size: int = 8
    """The number of images per step on each rank."""
    learning_rate: float = 1e-3
    """The peak learning rate of the schedule."""
    flip: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        require_integer("epochs", self.epochs)
        require_integer("batch_size", self.batch_size, minimum=2)  # Batch norm needs more than one value.
        require_number("learning_rate", self.learning_rate, 1e-9)
        require_integer("seed", self.seed, minimum=0)
