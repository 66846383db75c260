"""Generate a dataset of shapes, train a detector on it and evaluate it, without downloads."""

import argparse
import json
import shlex
from pathlib import Path

from feedframe.ops.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--out", type=Path, default="feedframe-demo", metavar="DIR", help="output directory (%(default)s)")
    add("--json", action="store_true", help="print the metrics as JSON, on the 0..1 scale")


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.detector.training.demo import run_demo

    demo = run_demo(arguments.out, progress=True)
    logger.info("\nResults on %d held-out test images:\n", demo.report.images)
    print(json.dumps(demo.report.to_dict()) if arguments.json else demo.report, flush=True)
    image_path = demo.test_pictures / "0000.jpg"
    summary = f"""
The data is synthetic and easy, so this score does not predict accuracy on real images.

  Training samples:  {demo.sheet}
  Evaluation report: {demo.page}
  Model:             {demo.model}

Run it on one image:
  {shlex.join(["feedframe", "detect", str(image_path), "-m", str(demo.model)])}

For real images, use these commands. They download the official YOLOv3-tiny weights once:
  feedframe detect photo.jpg                 detects COCO's 80 classes
  feedframe train your-dataset --out run     trains on your classes, from YOLO, COCO, VOC or CSV labels"""
    logger.info("%s", summary)
