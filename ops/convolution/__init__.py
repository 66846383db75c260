"""The CPU kernels of a convolutional network."""
