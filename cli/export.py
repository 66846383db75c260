"""Convert all splits of a labeled dataset to COCO, YOLO or Pascal VOC."""

import argparse

from feedframe.cli.dataset_options import add_class_options, add_dataset_options, get_class_mapping, get_dataset_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser, split_help="the split to export (default: all)")
    add = parser.add_argument
    add("output_directory", metavar="OUT", help="a new or empty directory")
    add("--format", required=True, choices=("coco", "yolo", "voc"), help="the output format")
    add("--link-images", action="store_true", help="create symbolic links to the images instead of copies")
    add("--masks", action="store_true", help="also export the instance masks")
    add("--keypoints", action="store_true", help="also export the keypoints")
    add_class_options(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from feedframe.dataframe.formats import export_dataset

    image_counts = export_dataset(
        arguments.dataset,
        arguments.output_directory,
        arguments.format,
        split=arguments.split,
        images=arguments.images,
        class_mapping=get_class_mapping(arguments),
        link_images=arguments.link_images,
        masks=arguments.masks,
        keypoints=arguments.keypoints,
        **get_dataset_options(arguments),
    )
    splits = ", ".join(f"{name} ({count:,} images)" for name, count in image_counts.items())
    print(f"Wrote {arguments.output_directory}: {splits}")
    if not (arguments.masks or arguments.keypoints or arguments.format == "voc"):
        print("The labels are boxes only. If the dataset has masks or keypoints, pass --masks or --keypoints.")
