"""Benchmark cases for the public operations: one module per group, each with `create_cases(inputs)`."""
