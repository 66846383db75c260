"""Runs the commands as several ranks that communicate over the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
TIMEOUT_SECONDS = 200


def run_distributed(rank_count, *arguments):
    rendezvous_options = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", rank_count, *rendezvous_options]
    command = list(map(str, [*launcher, "-m", "feedframe.cli", *arguments]))
    return subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


@pytest.fixture
def sample_images(run_cli, data):
    Path("images").mkdir()
    for index, image_path in enumerate(sorted((data / "coco/val2017").iterdir())[:5]):
        shutil.copy(image_path, f"images/{index}.jpg")


def test_three_rank_evaluation_matches_single_process(run_cli, data):
    dataset = (data / "coco/instances_val2017.json", "--images", data / "coco/val2017")
    command = ("eval", *dataset, "-m", data / "models/yolov3-tiny.weights", "--size", 96, "-d", "cpu", "--json")
    single_process = run_cli(*command, "--save-results", "single.json")
    distributed = run_distributed(3, *command, "--save-results", "distributed.json")
    assert (distributed.returncode, distributed.stdout) == (0, single_process.stdout), distributed.stderr
    assert json.loads(distributed.stdout)["ap"] > 0
    assert Path("distributed.json").read_bytes() == Path("single.json").read_bytes()
    assert distributed.stderr.count(single_process.stderr) == 1


def test_rank_without_rows_does_not_change_metrics(run_cli, data):
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [129, 187, 240, 331]}
    dataset = {"images": [{"id": 1, "file_name": "dog.jpg"}], "categories": [{"id": 1, "name": "dog"}]}
    Path("set.json").write_text(json.dumps(dataset | {"annotations": [box]}))
    inputs = ("--images", data / "darknet-photos", "-m", data / "models/yolov3-tiny.weights")
    distributed = run_distributed(2, "eval", "set.json", *inputs, "--json")
    assert distributed.returncode == 0, distributed.stderr
    assert json.loads(distributed.stdout)["ap"] == pytest.approx(1)


def test_two_rank_detection_matches_single_process(run_cli, sample_images):
    command = ("detect", "images", "-m", "small.weights", "-th", 0.05, "-d", "cpu", "--json")
    single_process = run_cli(*command, "--save-coco", "single.json", "--save-yolo", "single", "-o", "single")
    distributed = run_distributed(
        2, *command, "--save-coco", "distributed.json", "--save-yolo", "distributed", "-o", "distributed"
    )
    assert (distributed.returncode, distributed.stdout) == (0, single_process.stdout), distributed.stderr
    assert [json.loads(line)["path"] for line in distributed.stdout.splitlines()] == [
        f"images/{n}.jpg" for n in range(5)
    ]
    assert Path("distributed.json").read_bytes() == Path("single.json").read_bytes()
    files = [{path.name: path.read_bytes() for path in Path(name).iterdir()} for name in ("distributed", "single")]
    assert len(files[0]) == 11 and files[0] == files[1]


def test_rank_failure_terminates_other_ranks_without_launcher(run_cli, sample_images):
    """Simulates three machines. The last rank has no images."""
    Path("images/1.jpg").write_text("not an image")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = os.environ | ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "3"}
    command = [sys.executable, "-m", "feedframe.cli", "detect", "images/[01].jpg", "-m", "small.weights"]
    processes = [
        subprocess.Popen(
            [*command, "--save-coco", "detections.json"],
            env=environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        errors = [process.communicate(timeout=TIMEOUT_SECONDS)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [1, 1, 1], errors
    assert "1.jpg" in errors[1] and all("another rank has ended" in errors[rank] for rank in (0, 2))
    assert "Traceback" not in "".join(errors) and not Path("detections.json").exists()


@pytest.mark.parametrize(
    ("command", "option"), [("eval", "--report"), ("eval", "--save-results"), ("detect", "--save-coco")]
)
def test_unrecognized_output_file_is_rejected_before_decoding(get_cli_error, command, option):
    Path("corrupt.jpg").write_text("not an image")
    Path("existing").write_text("user content")
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}
    images = [{"id": 1, "file_name": "corrupt.jpg", "width": 9, "height": 9}]
    categories = [{"id": 1, "name": "0"}]
    Path("set.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": [box]}))
    source = "set.json" if command == "eval" else "corrupt.jpg"
    assert "existing: Feedframe did not write" in get_cli_error(
        command, source, "-m", "small.weights", option, "existing"
    )


def test_ggml_device_name_is_converted(get_cli_error):
    assert "not 'cuda:99'" in get_cli_error("detect", "--layers", "-m", "small.weights", "-d", "CUDA99")
