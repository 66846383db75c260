import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import settings

from feedframe.ops.codecs import jpeg
from feedframe.ops.compiler.jit import log_compilation_notice
from tests.support.s3_server import run_s3_server

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise importing it checks online for updates.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads would take CPU time from parallel tests.

# Otherwise the first test that compiles a kernel would capture the notice in its logs.
log_compilation_notice()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    """Hide GPUs unless `-m cuda` is passed, so that `device="auto"` selects the CPU, also in subprocesses.

    Triton's interpreter then runs the GPU kernels on the CPU. It must be enabled before Triton is imported.
    """
    if config.option.markexpr.split()[:1] != ["cuda"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_kernel_builds.py", "test_notebooks.py"))


@pytest.fixture(scope="session")
def data():
    """The directory of public weights, images and datasets, next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        abort = pytest.fail if os.environ.get("CI") else pytest.skip
        abort("needs the public test data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def shared_s3_server():
    with run_s3_server() as server:
        yield server


@pytest.fixture
def s3_server(shared_s3_server):
    """The loopback S3 server, without faults, latency or recorded requests."""
    shared_s3_server.reset()
    return shared_s3_server


@pytest.fixture
def bucket(s3_server):
    """The URL of an empty bucket."""
    return s3_server.create_bucket()


@pytest.fixture
def ultralytics(tmp_path_factory):
    from tests.support.ultralytics_import import import_ultralytics  # It imports torch, which most tests do not need.

    with import_ultralytics(tmp_path_factory.mktemp("ultralytics")) as package:
        yield package


@pytest.fixture
def decoded_jpegs(monkeypatch):
    """The arguments of each JPEG decode in this process."""
    monkeypatch.setattr(jpeg, "create_job", create_job := Mock(wraps=jpeg.create_job))
    return create_job.call_args_list
