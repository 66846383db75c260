"""The built-in network."""

from feedframe.detector.formats.cfg_writer import format_section

ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


def build_yolov3_tiny_cfg(class_count: int) -> str:
    """Return the cfg text of YOLOv3-tiny with `class_count` classes, so that `parse_cfg` builds every network."""
    sections = [format_section("net", width=416, height=416, channels=3)]
    for filters in (16, 32, 64, 128, 256, 512):
        sections += [_format_block(filters, 3), format_section("maxpool", size=2, stride=1 if filters == 512 else 2)]
    sections += [_format_block(1024, 3), _format_block(256, 1), _format_block(512, 3)]
    sections += [_format_head(class_count, "3,4,5"), format_section("route", layers=13), _format_block(128, 1)]
    sections += [format_section("upsample", stride=2), format_section("route", layers="19,8")]
    sections += [_format_block(256, 3), _format_head(class_count, "0,1,2")]
    return "".join(sections)


def _format_block(filters: int, size: int) -> str:
    return format_section("convolutional", filters=filters, size=size, pad=1, batch_normalize=1, activation="leaky")


def _format_head(class_count: int, mask: str) -> str:
    anchors = ", ".join(f"{width},{height}" for width, height in ANCHORS)
    logits = format_section("convolutional", filters=3 * (5 + class_count), size=1, activation="linear")
    return logits + format_section("yolo", classes=class_count, num=len(ANCHORS), anchors=anchors, mask=mask)
