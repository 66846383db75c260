"""Mutable iteration state: epoch counters and profiles."""
