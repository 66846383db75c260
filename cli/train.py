"""Fine-tune a detector on a labeled dataset. Repeating the command resumes an interrupted run."""

import argparse
import json

from feedframe.cli.dataset_options import add_dataset_options, get_dataset_options
from feedframe.cli.model_options import add_model_group, add_runtime_group, get_provided_options

_OPTION_NAMES = (
    *("images", "split", "cfg", "names", "size", "mask", "scratch"),
    *("epochs", "batch_size", "learning_rate", "flip", "seed", "device", "threads"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser, split_help="the split to train on (default: the training split)")
    add = parser.add_argument
    add("-o", "--out", required=True, metavar="DIR", help="a new or empty directory, or a run to resume")
    add("--json", action="store_true", help="print the best model's validation metrics as JSON")
    add = add_model_group(parser, include_fit=False).add_argument
    add("--scratch", action="store_true", help="start from random weights")
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=int, metavar="N", help="epoch count (default: 30)")
    add("--batch-size", type=int, metavar="N", help="images per step on each rank (default: 8)")
    add("--learning-rate", "--lr", type=float, metavar="RATE", help="peak AdamW learning rate (default: 0.001)")
    add("--no-flip", dest="flip", action="store_false", help="disable horizontal flips, as for text or arrows")
    add("--seed", type=int, metavar="N", help="the random seed (default: 0)")
    add_runtime_group(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.detector import ranks, train

    with ranks.joined(arguments.device):
        options = get_provided_options(arguments, *_OPTION_NAMES) | get_dataset_options(arguments)
        report = train(arguments.dataset, arguments.model, out=arguments.out, progress=True, **options).report
        if ranks.is_first():
            print(json.dumps(report.to_dict()) if arguments.json else report)
