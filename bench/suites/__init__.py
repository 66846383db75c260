"""One module per suite, with a one-line docstring and `run(config)`. The suite's name ends at the first underscore.

`run` returns or yields printable dataclasses with a field `is_target_met`, such as those of `run_comparison`. Their
optional `get_cells()` is a row of a Markdown table. A suite that sets `IS_SLOW` runs only when named, and a suite
with several cases checks `config.is_selected` before each.
"""
