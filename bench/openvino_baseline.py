"""The same network in OpenVINO, with uint8 input and the same number of threads."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray

from bench.config import Images
from feedframe.detector.network.torch_module import NetworkModule

Heads = list[NDArray[np.float32]]
Settings = dict[str, Callable[[], Heads]]

LATENCY = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1"}


def convert(module: NetworkModule) -> ov.Model:
    """A model that takes a batch of uint8 NHWC images."""
    module, shape = copy.deepcopy(module).eval(), module.network.input
    # Scaling the first layer's weights instead of the pixels saves OpenVINO a pass over each image.
    next(layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)).weight.data /= 255
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(module, (torch.zeros(2, *shape),), dynamic_shapes=any_batch)
    model = ov.convert_model(exported, input=[-1, *shape])
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    steps.input().preprocess().convert_element_type(ov.Type.f32)
    return steps.build()


def compile_model(model: ov.Model, threads: int, batch: int = 1, **overrides: str) -> ov.CompiledModel:
    """Compile for a fixed batch size, with one stream per core unless `overrides` changes that."""
    model = model.clone()
    model.reshape([batch, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    config = {"INFERENCE_NUM_THREADS": str(threads), "NUM_STREAMS": str(threads), "PERFORMANCE_HINT": "THROUGHPUT"}
    return ov.Core().compile_model(model, "CPU", config | overrides)


def get_precision(compiled: ov.CompiledModel) -> str:
    """The type of the layers that are not quantized."""
    return f"{compiled.get_property('INFERENCE_PRECISION_HINT').get_type_name()} floats"


def create_throughput_tasks(model: ov.Model, images: Images, threads: int, **overrides: str) -> Settings:
    """A task over `images` for each request size that may be the fastest."""
    compiled = {1: compile_model(model, threads, 1, **overrides)}
    if len(images) % 4 == 0 and len(images) >= 4 * threads:
        with suppress(RuntimeError):  # On AVX2, OpenVINO 2026.5 cannot compile Yolo-Fastest for a batch.
            compiled[4] = compile_model(model, threads, 4, **overrides)
    return {
        f"{get_precision(compiled_model)}, batch {batch}": _create_streaming_task(
            compiled_model, [images], batch, threads
        )
        for batch, compiled_model in compiled.items()
    }


def create_latency_tasks(model: ov.Model, images: Images, threads: int, batch: int) -> Settings:
    """Tasks that wait for each batch: as one request, or with its images distributed over streams."""
    batches = np.split(images, len(images) // batch)
    settings: Settings = {}
    for smt in ("YES", "NO"):
        compiled = compile_model(model, threads, batch, **LATENCY, ENABLE_HYPER_THREADING=smt)
        name = f"{get_precision(compiled)}, latency mode, SMT {smt.lower()}"
        settings[name] = partial(_infer_sequentially, compiled.create_infer_request(), batches)
    if batch > 1:
        compiled = compile_model(model, threads)
        settings[f"{get_precision(compiled)}, streams"] = _create_streaming_task(compiled, batches, 1, threads)
    return settings


def _infer_sequentially(request: ov.InferRequest, batches: list[Images]) -> Heads:
    for batch in batches:
        outputs = request.infer({0: batch}, share_inputs=True, share_outputs=True)
    return [head[-1] for head in outputs.to_tuple()]


def _create_streaming_task(
    compiled: ov.CompiledModel, groups: list[Images], batch: int, stream_count: int
) -> Callable[[], Heads]:
    """A task that keeps every stream busy within each group, and returns the last image's heads."""
    queue = ov.AsyncInferQueue(compiled, 2 * stream_count)

    def run_task() -> Heads:
        for images in groups:
            for start in range(0, len(images), batch):
                request = queue[queue.get_idle_request_id()]
                queue.start_async({0: images[start : start + batch]}, share_inputs=True)
            queue.wait_all()
        return [output.data[-1] for output in request.output_tensors]

    return run_task


def infer(request: ov.InferRequest, image: Images) -> Heads:
    """The heads of one HWC image, valid until the request's next use. Nothing is copied."""
    return _infer_sequentially(request, [image[None]])
