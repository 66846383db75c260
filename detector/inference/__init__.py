"""Preprocessing, postprocessing and the resulting detections."""
