"""Benchmarks Feedframe against the fastest alternative libraries: `python -m bench`."""

import os
import tempfile

# Set before any baseline is imported, so that none sends telemetry or checks for updates.
os.environ.update(
    NNCF_CI="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=tempfile.gettempdir(),
    YOLO_OFFLINE="true",
    YOLO_VERBOSE="false",
)
