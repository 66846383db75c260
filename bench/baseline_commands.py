"""Baseline scripts for Feedframe's commands: `python -m bench.baseline_commands NAME ...`.

Each imports only what it needs, because its startup is timed too.
"""

import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

SIZE = 416
NMS_IOU = 0.45
StrPath = str | Path


class OpenCvYolo:
    def __init__(self, cfg: StrPath, weights: StrPath) -> None:
        import cv2

        self._net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))

    def detect(self, image: Any, threshold: float = 0.5, max_detections: int | None = None) -> tuple[Any, Any, Any]:
        """Boxes as x, y, width and height, scores and labels, in an RGB image."""
        import cv2
        import numpy as np

        size = np.array(image.shape[1::-1])
        scaled_size = size * SIZE // size.max()
        offset = (SIZE - scaled_size) // 2
        (left, top), (right, bottom) = offset, SIZE - scaled_size - offset
        resized = cv2.resize(image, scaled_size.tolist())
        letterboxed = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(128,) * 3)
        self._net.setInput(cv2.dnn.blobFromImage(letterboxed, 1 / 255))
        predictions = np.concatenate(self._net.forward(self._net.getUnconnectedOutLayersNames()))
        rows, labels = np.nonzero(predictions[:, 5:] > threshold)
        centers, sizes = predictions[rows, :2] * SIZE - offset, predictions[rows, 2:4] * SIZE
        top_left, bottom_right = (
            np.clip((centers + half * sizes) * (size / scaled_size), 0, size) for half in (-0.5, 0.5)
        )
        boxes: Any = np.hstack([top_left, bottom_right - top_left])
        scores: Any = predictions[rows, 5 + labels]
        kept_indices = np.array(cv2.dnn.NMSBoxesBatched(boxes, scores, labels.tolist(), threshold, NMS_IOU), int)[
            :max_detections
        ]
        return boxes[kept_indices], scores[kept_indices], labels[kept_indices]


def detect(cfg: str, weights: str, directory: str, *paths: str) -> dict[str, Any]:
    import cv2

    network, count = OpenCvYolo(cfg, weights), 0
    for path in paths:
        image: Any = cv2.imread(path)
        for box, score, label in zip(*network.detect(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)), strict=True):
            corners = box.astype(int).tolist()
            cv2.rectangle(image, corners, (0, 255, 0), 2)
            cv2.putText(image, f"{label} {score:.0%}", corners[:2], cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 255, 0))
            count += 1
        cv2.imwrite(str(Path(directory) / Path(path).name), image)
    return {"boxes": count}


def score(annotations: StrPath, results: Any) -> dict[str, Any]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(None):
        truth = COCO(annotations)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"ap": evaluation.stats[0]}


def evaluate(cfg: str, weights: str, annotations: str, images: str) -> dict[str, Any]:
    import cv2

    network, dataset = OpenCvYolo(cfg, weights), json.loads(Path(annotations).read_bytes())
    ids, results = sorted(category["id"] for category in dataset["categories"]), []
    for record in dataset["images"]:
        predictions = network.detect(cv2.imread(f"{images}/{record['file_name']}", cv2.IMREAD_COLOR_RGB), 0.001, 100)
        results += [
            {"image_id": record["id"], "bbox": box, "score": value, "category_id": ids[label]}
            for box, value, label in zip(*(array.tolist() for array in predictions), strict=True)
        ]
    return score(annotations, results)


def scan_yolo_dataset(directory: Path) -> list[Any]:
    """Each image's labels. Ultralytics checks every file, unless it finds its `labels.cache`."""
    from ultralytics.data import YOLODataset

    data = {"names": dict(enumerate(range(80))), "channels": 3}
    return [record["cls"] for record in YOLODataset(str(directory / "images"), data=data, augment=False).labels]


def inspect(directory: str) -> dict[str, Any]:
    (Path(directory) / "labels.cache").unlink(missing_ok=True)
    return {"boxes": sum(map(len, scan_yolo_dataset(Path(directory))))}


def convert(weights: str, output_path: str, layers: str) -> dict[str, Any]:
    """Convert darknet weights to GGUF. As in ggml's script, `layers` gives each layer's shape and batch norm flag."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(output_path, "yolo")
    with Path(weights).open("rb") as file:
        file.seek(20)
        for index, (shape, has_batch_norm) in enumerate(json.loads(layers)):
            for name in ("biases", *(("scales", "rolling_mean", "rolling_variance") if has_batch_norm else ())):
                writer.add_tensor(f"l{index}_{name}", np.fromfile(file, np.float32, shape[0]))
            writer.add_tensor(f"l{index}_weights", np.fromfile(file, np.float32, math.prod(shape)).reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {}


if __name__ == "__main__":
    commands: dict[str, Any] = {function.__name__: function for function in (detect, score, evaluate, inspect, convert)}
    print(json.dumps(commands[sys.argv[1]](*sys.argv[2:])))
