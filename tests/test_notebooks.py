from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))
SHORTEN_DEMO = """
from feedframe.detector.training import demo
demo.IMAGE_COUNTS, demo.SIZE, demo.EPOCHS = {"train": 160, "val": 8, "test": 20}, 96, 3
"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Shared, so that the demo's model is trained once."""
    return tmp_path_factory.mktemp("notebooks")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_displays_its_images(path, working_directory):
    def count_images(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        return sum("image/jpeg" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    stored_count = count_images(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SHORTEN_DEMO))
    NotebookClient(notebook, resources={"metadata": {"path": working_directory}}).execute()
    assert count_images(notebook) == stored_count > 0
