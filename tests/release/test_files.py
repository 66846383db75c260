"""Files that release 0.1.0 wrote keep their contents and behavior.

tests/detector/ covers float32 GGUF and darknet files, with those in released_models/.
"""

import json
import sys

import numpy as np
import onnxruntime
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, train
from tests.release import pipelines
from tests.release.pipelines import FIXTURES, STARTING_MODEL, create_image

CLASSES = ["cat", "traffic light"]


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def compute_dense_output(model_path):
    detector = Detector.load(model_path, device="cpu", precision="fp32")
    return np.asarray(detector.decode(detector.heads(create_image(0, 32, 64)[None])))


def test_float16_gguf_gives_released_output():
    expected = np.load(FIXTURES / "float16_output.npy")
    np.testing.assert_allclose(compute_dense_output(FIXTURES / "float16.gguf"), expected, atol=1e-4)


def test_released_onnx_matches_current_detector_and_export(tmp_path):
    Detector.load(STARTING_MODEL, device="cpu").save(tmp_path / "model.onnx")
    released, current = (onnxruntime.InferenceSession(root / "model.onnx") for root in (FIXTURES, tmp_path))
    images = create_image(0, 32, 64).transpose(2, 0, 1)[None] / np.float32(255)
    for session in (released, current):
        (output,) = session.run(["output"], {"input": images})
        np.testing.assert_allclose(output, compute_dense_output(STARTING_MODEL), atol=1e-4)
    released_metadata = released.get_modelmeta().custom_metadata_map
    assert released_metadata
    assert released_metadata.items() <= current.get_modelmeta().custom_metadata_map.items()


def assert_dataset_is_complete(frame):
    rows = list(frame.read_image("path"))
    assert (frame.classes, len(rows)) == (CLASSES, 6)
    for index, row in enumerate(rows):
        labels = list(range(min(index, 2)))
        boxes = np.reshape([[12 * label, 2.5, 12 * label + 10, 14.5] for label in labels], (-1, 4)) + index
        assert row["labels"].tolist() == labels
        np.testing.assert_allclose(row["boxes"], boxes, atol=1e-4)
        np.testing.assert_array_equal(row["image"], create_image(index, 24, 32))


def test_yolo_export_opens():
    assert_dataset_is_complete(DataFrame.from_annotations(FIXTURES / "yolo"))


@pytest.mark.parametrize("reader_name", ["from_coco", "from_annotations"])
def test_coco_export_opens(reader_name):
    frame = getattr(DataFrame, reader_name)(FIXTURES / "coco.json", images=FIXTURES / "yolo/images/train")
    assert_dataset_is_complete(frame)
    assert list(frame.category_ids) == [3, 7]
    assert list(frame.column("image_id")) == list(range(10, 16))


def test_frame_state_resumes_mid_epoch():
    saved = read_json(FIXTURES / "frame_state.json")
    frame = pipelines.create_resumable_pipeline()
    frame.load_state_dict(saved["state"])
    assert [pipelines.list_batches(frame) for _ in range(2)] == saved["remaining_epochs"]


def test_unfinished_run_resumes(tmp_path):
    output_directory = (FIXTURES / "run").copy(tmp_path / "run")
    optimizers = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        run = train(FIXTURES / "yolo", STARTING_MODEL, out=output_directory, **pipelines.TRAINING_OPTIONS)
    assert len(optimizers) == pipelines.STEPS_PER_EPOCH
    step_counts = {int(state["step"]) for state in optimizers[-1].state.values()}
    assert step_counts == {2 * pipelines.STEPS_PER_EPOCH}
    first_loss, second_loss = read_json(FIXTURES / "losses.json")
    # Training uses bfloat16 or float32, depending on the processor.
    assert [epoch.loss for epoch in run.history] == [first_loss, pytest.approx(second_loss, rel=0.01)]
    assert list(run.detector.names) == CLASSES


@pytest.mark.parametrize("name", pipelines.CACHED_PIPELINES)
def test_image_cache_hits(name, tmp_path, caplog):
    if name == "user_function" and sys.version_info[:2] != (3, 14):
        pytest.skip("the cache key includes the function's Python 3.14 bytecode")
    directory = (FIXTURES / "caches" / name).copy(tmp_path / "cache")
    images = [row["image"] for row in pipelines.CACHED_PIPELINES[name](directory)]
    np.testing.assert_array_equal(images, np.load(FIXTURES / "caches" / f"{name}.npy"), strict=True)
    assert not caplog.records
    # A miss would create another file or append to this one. The header records the current boot.
    header_size = 64
    actual, expected = (
        {path: content[header_size:] for path, content in read_files(root).items()}
        for root in (directory, FIXTURES / "caches" / name)
    )
    assert actual == expected


def test_image_cache_serves_stored_pixels(tmp_path):
    directory = (FIXTURES / "caches/decoded").copy(tmp_path / "cache")
    (path,) = directory.iterdir()
    path.write_bytes(path.read_bytes().replace(create_image(1).tobytes(), create_image(9).tobytes()))
    images = [row["image"] for row in pipelines.CACHED_PIPELINES["decoded"](directory)]
    np.testing.assert_array_equal(images, [create_image(index) for index in (0, 9, 2, 3)])
