import re

from tests.test_docs import EXAMPLES, MANUAL, run_examples

PAGE_NAME = "docs/tutorial.md"


def test_tutorial_shows_its_actual_output(request, capsys):
    expected = re.findall(r"^```text\n(.*?)^```", MANUAL[PAGE_NAME].read_text(), re.MULTILINE | re.DOTALL)
    run_examples(PAGE_NAME, EXAMPLES[PAGE_NAME], request)
    assert capsys.readouterr().out == "".join(expected)
