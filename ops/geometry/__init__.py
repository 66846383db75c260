"""Geometric transforms, boxes and non-maximum suppression."""
