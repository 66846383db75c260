"""Adapts the torchvision v2 and Albumentations transforms that `map` receives.

Neither package is imported unless the user has imported it.
"""
