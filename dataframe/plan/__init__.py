"""The immutable description of a frame: its row order and its column graph."""
