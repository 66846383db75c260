"""Renders image recipes on a CUDA GPU.

The host packs a slice of a batch into one pinned buffer: descriptors, filter taps and the source pixels that the rows
read. A Triton kernel then renders from the uploaded buffer into the batch. The CPU renderer's code computes the
geometry and the taps, so both renderers share one definition of every separable filter.
"""
