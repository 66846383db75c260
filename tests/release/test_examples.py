"""The documented examples of release 0.1.0 run with only the changelog's upgrade steps applied."""

import pytest

from tests.release.pipelines import FIXTURES
from tests.test_docs import EXAMPLES, extract_examples, run_examples

UPGRADE_STEPS = {"images.md": [("to_targets(batch)", "to_targets(batch, label_offset=0)")]}


@pytest.mark.parametrize("page", sorted(FIXTURES.glob("examples/*.md")), ids=lambda page: page.name)
def test_released_examples_run(page, request):
    blocks = extract_examples(page)
    assert blocks
    for old, new in UPGRADE_STEPS.get(page.name, ()):
        assert any(old in block for block in blocks), f"{page.name} does not contain {old!r}"
        blocks = [block.replace(old, new) for block in blocks]
    if page.name == "training.md" and any(current[: len(blocks)] == blocks for current in EXAMPLES.values()):
        pytest.skip("training is slow, and tests/test_docs.py runs identical examples")
    run_examples(page.name, blocks, request)
