"""Object detectors: loading, detection, evaluation and training."""

from typing import TYPE_CHECKING

from feedframe.ops.runtime.lazy_imports import create_lazy_exports

if TYPE_CHECKING:
    from feedframe.detector.detector import Detector
    from feedframe.detector.evaluation.comparison import Comparison
    from feedframe.detector.evaluation.difference import Difference
    from feedframe.detector.evaluation.evaluator import Evaluator
    from feedframe.detector.evaluation.report import Report
    from feedframe.detector.inference.detection_model import DetectionModel, InputSpec, Predictions
    from feedframe.detector.inference.detections import Detection, Detections
    from feedframe.detector.model_comparison import compare
    from feedframe.detector.training.loss import Loss, yolo_loss
    from feedframe.detector.training.train import Run, train

__all__ = [
    "Comparison",
    "Detection",
    "DetectionModel",
    "Detections",
    "Detector",
    "Difference",
    "Evaluator",
    "InputSpec",
    "Loss",
    "Predictions",
    "Report",
    "Run",
    "compare",
    "train",
    "yolo_loss",
]

__getattr__, __dir__ = create_lazy_exports(
    __name__,
    {
        **dict.fromkeys(("Detection", "Detections"), "inference.detections"),
        "Detector": "detector",
        "compare": "model_comparison",
        "Comparison": "evaluation.comparison",
        "Difference": "evaluation.difference",
        "Evaluator": "evaluation.evaluator",
        "Report": "evaluation.report",
        **dict.fromkeys(("DetectionModel", "InputSpec", "Predictions"), "inference.detection_model"),
        **dict.fromkeys(("Loss", "yolo_loss"), "training.loss"),
        **dict.fromkeys(("Run", "train"), "training.train"),
    },
)
