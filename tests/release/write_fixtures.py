"""Regenerates fixtures/ with release 0.1.0. Run it from the repository root, on Python 3.14:

git worktree add ../release b422677
PYTHONPATH=../release/typings python -m tests.release.write_fixtures ../release
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import feedframe.dataframe
from feedframe.dataframe import DataFrame
from feedframe.detector import Detector, train
from tests.release import pipelines
from tests.release.pipelines import FIXTURES, STARTING_MODEL, TRAINING_OPTIONS
from tests.test_docs import extract_examples


def write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value) + "\n")


def write_examples(checkout):
    (FIXTURES / "examples").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        # feedframe.dataframe.extensions replaces the internal imports of the example in architecture.md.
        if page.name != "architecture.md" and (blocks := extract_examples(page)):
            text = "\n".join(f"```python\n{block}```\n" for block in blocks)
            (FIXTURES / "examples" / page.name).write_text(text)


def write_pipeline_values():
    arrays = {
        f"{name}/{column}": values
        for name in pipelines.PIPELINE_NAMES
        for column, values in pipelines.compute_columns(name).items()
    }
    np.savez_compressed(FIXTURES / "pipelines.npz", **arrays)


def write_frame_state():
    frame = pipelines.create_resumable_pipeline()
    frame.set_epoch(2)
    states, batches = zip(*((frame.state_dict(), batch) for batch in frame), strict=True)
    epochs = [pipelines.list_batches(batches[1:]), pipelines.list_batches(frame)]
    write_json("frame_state.json", {"state": states[0], "remaining_epochs": epochs})


def write_caches():
    for name, create_pipeline in pipelines.CACHED_PIPELINES.items():
        images = [row["image"] for row in create_pipeline(FIXTURES / "caches" / name)]
        np.save(FIXTURES / "caches" / f"{name}.npy", images)


def write_datasets():
    """Export a COCO dataset with sparse ids and one background image to YOLO, and to COCO beside it."""
    images, annotations = [], []
    for index in range(6):
        Image.fromarray(pipelines.create_image(index, 24, 32)).save(f"{index}.png")
        images.append({"id": 10 + index, "file_name": f"{index}.png", "width": 32, "height": 24})
        for label in range(min(index, 2)):
            box = [index + 12 * label, 2.5 + index, 10, 12]
            annotations.append(
                {"id": len(annotations) + 1, "image_id": 10 + index, "category_id": 3 + 4 * label, "bbox": box}
            )
    categories = [{"id": 3, "name": "cat"}, {"id": 7, "name": "traffic light"}]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    Path("source.json").write_text(json.dumps(dataset))
    frame = DataFrame.from_coco("source.json", images=".")
    frame.to_yolo(FIXTURES / "yolo", "train")
    frame.to_coco("coco.json")
    shutil.copy("coco.json", FIXTURES)


def write_models():
    detector = Detector.load(STARTING_MODEL, device="cpu", precision="fp32")
    detector.save(FIXTURES / "model.onnx")
    detector.save(FIXTURES / "float16.gguf", float16=True)
    detector = Detector.load(FIXTURES / "float16.gguf", device="cpu", precision="fp32")
    heads = detector.heads(pipelines.create_image(0, 32, 64)[None])
    np.save(FIXTURES / "float16_output.npy", detector.decode(heads))


def write_unfinished_run():
    """Interrupt a run in its second epoch, and record the losses of an uninterrupted one."""
    step_numbers = count(1)

    def interrupt_second_epoch(*_):
        if next(step_numbers) > pipelines.STEPS_PER_EPOCH:
            raise InterruptedError

    with register_optimizer_step_post_hook(interrupt_second_epoch), suppress(InterruptedError):
        train(FIXTURES / "yolo", STARTING_MODEL, out="unfinished", **TRAINING_OPTIONS)
    shutil.copytree("unfinished", FIXTURES / "run", ignore=shutil.ignore_patterns(".*", "curves.png"))
    run = train(FIXTURES / "yolo", STARTING_MODEL, out="finished", **TRAINING_OPTIONS)
    write_json("losses.json", [epoch.loss for epoch in run.history])


def main():
    checkout = Path(sys.argv[1]).resolve()
    if not Path(feedframe.dataframe.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"feedframe was not imported from {checkout}. Set PYTHONPATH={checkout / 'typings'}.")
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with TemporaryDirectory() as directory, chdir(directory):
        write_examples(checkout)
        write_pipeline_values()
        write_frame_state()
        write_caches()
        write_datasets()
        write_models()
        write_unfinished_run()


if __name__ == "__main__":
    main()
