"""Convert a model between darknet and GGUF, or to ONNX."""

import argparse
from pathlib import Path

from feedframe.cli.model_options import add_network_options, get_network_options
from feedframe.ops.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="IN", help="darknet weights or a GGUF file")
    parser.add_argument("out", type=Path, metavar="OUT", help="a .gguf, .onnx, or .weights with its .cfg and .names")
    parser.add_argument("--float16", action="store_true", help="store GGUF kernels as float16, halving the file size")
    add_network_options(parser.add_argument_group("model"))


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.detector.models.loader import load_model
    from feedframe.detector.models.writer import save_model

    model = load_model(arguments.model, **get_network_options(arguments))
    output_paths = save_model(model, arguments.out, float16=arguments.float16)
    logger.info("Wrote %s", ", ".join(map(str, output_paths)))
