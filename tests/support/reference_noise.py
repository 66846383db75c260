"""The noise color step's values, computed with Python integers and float64."""

import math

import numpy as np


def finalize_murmur3(bits):
    bits %= 2**32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
    return bits ^ bits >> 16


def generate_reference_noise(shape, first_seed, second_seed):
    """Return standard normal values of the HWC `shape`."""
    noise = np.empty(shape)
    for y, x, channel in np.ndindex(shape):
        row_state = finalize_murmur3(finalize_murmur3(y + first_seed) + second_seed + channel * 2**24)
        radius_index, angle_index = divmod(finalize_murmur3(row_state + x * 0x9E3779B9), 2**12)
        radius = math.sqrt(-2 * math.log((radius_index + 0.5) / 2**20))
        noise[y, x, channel] = -radius * math.cos(math.pi * (angle_index + 0.5) / 2**12)
    return noise
