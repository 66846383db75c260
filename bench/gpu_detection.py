"""G3 and G4: YOLOv3-tiny on the GPU, compared with torch, torchvision and DataLoader."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.io import decode_image
from torchvision.ops import batched_nms
from torchvision.transforms import v2

from bench.comparison import Baseline, Comparison, run_comparison
from bench.config import SIZE, BenchmarkConfig
from bench.loaders import create_data_loader
from bench.rates import NotRun
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, Evaluator
from feedframe.detector.backends.torch_backend import build_inference_module
from feedframe.detector.inference.postprocessing import EVALUATE_DETECTIONS, EVALUATE_THRESHOLD, NMS_IOU
from feedframe.detector.network.head_decoding import decode_boxes, decode_scores, view_by_anchor
from feedframe.ops.runtime import gpu

IMAGE_COUNT = 2048
BATCH_SIZE = 64
MAX_NMS_CANDIDATES = 1000

DetectionArrays = tuple[Tensor, Tensor, Tensor]
"""Boxes, scores and labels, on the host."""
Forward = Callable[[Tensor], list[Tensor]]
"""Computes the raw heads of a uint8 NCHW batch."""


class TorchDetector:
    """Folded batch norm, channels-last float16, decoding of the whole batch, and NMS image by image."""

    def __init__(self, detector: Detector, wrap_forward: Callable[[Forward], Forward]) -> None:
        self._graph, self._device = detector.network, detector.device
        self._dtype = torch.float16 if self._device.type == "cuda" else torch.float32
        self._module = build_inference_module(self._graph, detector.module.copy_weights()).to(self._device, self._dtype)
        self._forward, self._grids = wrap_forward(self._compute_heads), []
        for head in self._graph.heads:
            columns, rows = torch.arange(head.shape.width), torch.arange(head.shape.height)
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]
            anchors = torch.tensor(head.anchors)[list(head.mask)]
            self._grids.append((cells.to(self._device), anchors.to(self._device)))

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> list[DetectionArrays]:
        boxes, scores = [], []
        raw_heads = self._forward(images.to(self._device, non_blocking=True))
        for raw, head, (cells, anchors) in zip(raw_heads, self._graph.heads, self._grids, strict=True):
            predictions = view_by_anchor(raw.float(), head)
            boxes.append(decode_boxes(predictions, cells, anchors, head, self._graph.input).flatten(1, 3))
            scores.append(decode_scores(predictions, head).flatten(1, 3))
        top_scores, pairs = torch.cat(scores, 1).flatten(1).topk(MAX_NMS_CANDIDATES)
        classes = scores[0].shape[-1]
        top_boxes = torch.cat(boxes, 1).take_along_dim((pairs // classes)[..., None], 1)
        counts = (top_scores > EVALUATE_THRESHOLD).sum(1).tolist()
        return list(map(self._suppress, top_boxes, top_scores, pairs % classes, counts, strict=True))

    def _compute_heads(self, images: Tensor) -> list[Tensor]:
        return list(self._module(images.contiguous(memory_format=torch.channels_last).to(self._dtype) / 255))

    def _suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor, count: int) -> DetectionArrays:
        kept_indices = batched_nms(boxes[:count], scores[:count], labels[:count], NMS_IOU)[:EVALUATE_DETECTIONS]
        return boxes[kept_indices].cpu(), scores[kept_indices].cpu(), labels[kept_indices].cpu()


def _replay_in_graph(forward: Forward) -> Forward:
    entries: dict[torch.Size, tuple[Tensor, torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def replay_graph(images: Tensor) -> list[Tensor]:
        if images.shape not in entries:
            zeros = torch.zeros_like(images)
            entries[images.shape] = zeros, *gpu.capture_graph(partial(forward, zeros), images.device)
        inputs, graph, heads = entries[images.shape]
        inputs.copy_(images)
        graph.replay()
        return heads

    return replay_graph


def _create_baselines(detector: Detector, row: str) -> tuple[dict[str, TorchDetector], list[NotRun]]:
    """Return the baseline in each setting that may be its fastest, and the settings that cannot run."""
    if detector.device.type != "cuda":
        return {"eager": TorchDetector(detector, lambda forward: forward)}, []
    baselines = {"CUDA graph": TorchDetector(detector, _replay_in_graph)}
    compiled = TorchDetector(detector, partial(torch.compile, dynamic=False))
    try:
        compiled(torch.zeros((BATCH_SIZE, 3, SIZE, SIZE), dtype=torch.uint8))
    except RuntimeError as error:  # For example, there is no C compiler.
        return baselines, [NotRun(f"{row}, torch.compile", str(error).partition("\n")[0])]
    return baselines | {"torch.compile": compiled}, []


def compare_network(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Comparison | NotRun]:
    detector = Detector.load(config.weights, device=device, threads=config.threads)
    baselines, skipped = _create_baselines(detector, row)
    yield from skipped
    frame = detector.prepare(DataFrame({"path": config.list_image_paths(config.scale_count(IMAGE_COUNT))}))
    batches = list(frame.batch(BATCH_SIZE).copy_to_gpu(device))
    postprocess = partial(detector.postprocess, threshold=EVALUATE_THRESHOLD, max_detections=EVALUATE_DETECTIONS)

    def run_candidate() -> int:
        return sum(
            len(detections) for batch in batches for detections in postprocess(detector.heads(batch["image"]), batch)
        )

    def run_baseline(detect: TorchDetector) -> int:
        return sum(len(scores) for batch in batches for _, scores, _ in detect(batch["image"]))

    baseline = Baseline("Torch", 2, {name: partial(run_baseline, detect) for name, detect in baselines.items()})
    yield from run_comparison(
        run_candidate,
        [baseline],
        item_count=len(frame),
        rounds=config.rounds,
        describe_output="{:,} boxes".format,
        row=row,
    )


class LetterboxedDataset(Dataset[Any]):
    def __init__(self, frame: DataFrame) -> None:
        self._rows = list(zip(frame.column("image_id"), frame.column("path"), strict=True))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        image_id, path = self._rows[index]
        image = decode_image(str(path), mode="RGB")
        size = torch.tensor(image.shape[:0:-1])
        scaled_size = size * SIZE // size.max()
        offset = (SIZE - scaled_size) // 2
        (left, top), (width, height) = offset.tolist(), scaled_size.tolist()
        canvas = torch.full((3, SIZE, SIZE), 128, dtype=torch.uint8)
        canvas[:, top : top + height, left : left + width] = v2.functional.resize(
            image, [height, width], antialias=False
        )
        return canvas, image_id, offset.repeat(2), (size / scaled_size).repeat(2), size.repeat(2)


def compare_files_to_ap(config: BenchmarkConfig, device: torch.device, row: str) -> Iterator[Comparison | NotRun]:
    detector = Detector.load(config.weights, device=device, threads=config.threads)
    baselines, skipped = _create_baselines(detector, row)
    yield from skipped
    frame = _build_repeated_coco(config, config.scale_count(IMAGE_COUNT))
    loader = create_data_loader(LetterboxedDataset(frame), BATCH_SIZE, config.threads, pin_memory=device.type == "cuda")

    def run_baseline(detect: TorchDetector) -> float:
        evaluator = Evaluator(frame, names=detector.names)
        for images, ids, *geometry in loader:
            boxes, scores, labels = zip(*detect(images), strict=True)
            mapped = [
                ((image_boxes - offset) * scale).clamp(min=0).minimum(size)
                for image_boxes, offset, scale, size in zip(boxes, *geometry, strict=True)
            ]
            evaluator.update(ids, mapped, scores, labels)
        return evaluator.compute().ap

    baseline = Baseline("DataLoader", 3, {name: partial(run_baseline, detect) for name, detect in baselines.items()})
    yield from run_comparison(
        lambda: detector.evaluate(frame).ap,
        [baseline],
        item_count=len(frame),
        rounds=config.rounds,
        describe_output="AP {:.4f}".format,
        row=row,
    )


def _build_repeated_coco(config: BenchmarkConfig, count: int) -> DataFrame:
    """Repeat the images under new ids, because a few hundred are too few to time on a GPU."""
    dataset = json.loads(config.annotations.read_bytes())
    originals = [dataset["images"][index % len(dataset["images"])] for index in range(count)]
    pairs = [
        (index, box)
        for index, image in enumerate(originals)
        for box in dataset["annotations"]
        if box["image_id"] == image["id"]
    ]
    dataset["images"] = [image | {"id": index} for index, image in enumerate(originals)]
    dataset["annotations"] = [box | {"id": id_, "image_id": index} for id_, (index, box) in enumerate(pairs, 1)]
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "repeated.json")).write_text(json.dumps(dataset))
        return DataFrame.from_coco(file, images=config.images)
