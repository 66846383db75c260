import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image


@contextmanager
def import_ultralytics(config_directory):
    """Yield the package in offline mode, and restore the global settings that it changes afterward."""
    thread_count = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ), np.printoptions():
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(config_directory))
        patch.setattr(torch, "save", torch.save)
        patch.setattr(Image, "open", Image.open)
        import ultralytics.utils.nms

        yield ultralytics
    torch.set_num_threads(thread_count)
    torch.set_printoptions(profile="default")
