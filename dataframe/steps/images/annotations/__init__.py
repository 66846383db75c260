"""Transforms boxes, keypoints and masks together with their image."""
