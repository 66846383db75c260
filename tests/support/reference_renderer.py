"""A per-pixel float64 reference renderer for recipes, which shares no code with the kernel."""

import colorsys
import math

import numpy as np

from feedframe.ops.geometry.filters import Filter
from feedframe.ops.rendering.color_kernels import ColorStepKind
from tests.support.reference_noise import generate_reference_noise


def evaluate_keys_cubic(distance, a):
    if distance < 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4) if distance < 2 else 0


def compute_axis_weights(filter_kind, position, step, start, end, sigma):
    """Return the weight of each source pixel in `start:end` for a sample at `position`."""
    weights = np.zeros(end - start)
    if filter_kind <= Filter.NEAREST:
        weights[np.clip(math.floor(position + 1e-9), start, end - 1) - start] = 1
        return weights
    if filter_kind == Filter.GAUSSIAN:
        radius = math.ceil(3 * sigma)
        reflected = np.pad(np.arange(end - start), radius, "reflect")[math.floor(position) - start :][: 2 * radius + 1]
        np.add.at(weights, reflected, np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2))
        return weights / weights.sum()
    width = max(step, 1) if filter_kind >= Filter.ANTIALIASED_LINEAR else 1
    radius = math.ceil(2 * max(step, 1)) + 1
    for pixel in range(math.floor(position) - radius, math.floor(position) + radius + 1):
        distance = abs(pixel + 0.5 - position) / width
        if filter_kind == Filter.CUBIC:
            weights[np.clip(pixel, start, end - 1) - start] += evaluate_keys_cubic(distance, -0.75)
        elif not start <= pixel < end:
            continue
        elif filter_kind == Filter.AREA:
            weights[pixel - start] = max(0, min(pixel + 1, position + step / 2) - max(pixel, position - step / 2))
        else:
            weights[pixel - start] = (
                evaluate_keys_cubic(distance, -0.5) if filter_kind == Filter.ANTIALIASED_CUBIC else max(0, 1 - distance)
            )
    return weights / weights.sum()


def project_point(matrix, point):
    """Return the source position of `point`, and the length of each coordinate's gradient, by the quotient rule."""
    *numerators, divisor = matrix @ point
    gradients = (matrix[:2, :2] * divisor - np.outer(numerators, matrix[2, :2])) / divisor**2
    return np.divide(numerators, divisor), np.hypot(*gradients.T)


def render_reference(recipe, row):
    """Return the image on the 0..1 scale, and a mask of the pixels too close to a layer edge to compare."""
    height, width = recipe.sizes[row]
    image = np.full((height, width, recipe.channels), recipe.fills[row])
    is_ambiguous = np.zeros((height, width), bool)
    for source, layer, planes in zip(recipe.sources[row], recipe.layers[row], recipe.planes[row], strict=True):
        if source is None:
            continue
        pixels = source.reshape(source.shape[-3:]) / (255 if source.dtype == np.uint8 else 1)
        (x0, y0, x1, y1), matrix = layer["window"], layer["matrix"]
        for y, x in np.ndindex(height, width):
            center = np.array([x + 0.5, y + 0.5, 1])
            is_ambiguous[y, x] |= (np.abs(planes @ center) < 1e-3).any()
            if (planes @ center > 0).all() and x0 < x1 and y0 < y1:
                (u, v), steps = project_point(matrix, center)
                if matrix[2, :2].any():  # A filter under perspective is at most as wide as its source.
                    steps = np.minimum(steps, (x1 - x0, y1 - y0))
                x_weights = compute_axis_weights(layer["filter"], u, steps[0], x0, x1, layer["sigma"])
                y_weights = compute_axis_weights(layer["filter"], v, steps[1], y0, y1, layer["sigma"])
                image[y, x] = np.einsum("y,x,yxc->c", y_weights, x_weights, pixels[y0:y1, x0:x1])
    for step in recipe.steps[row]:
        image = apply_color_step(image, step["kind"], step["values"].astype(float))
        if step["clamps"] and step["kind"] != ColorStepKind.IDENTITY:
            image = image.clip(0, 1)
    return image, is_ambiguous


def apply_color_step(image, kind, values):
    image = image.copy()
    if kind == ColorStepKind.MATRIX:
        matrix = values.reshape(3, 4)
        image = image @ matrix[:, :3].T + matrix[:, 3]
    elif kind == ColorStepKind.CONTRAST:
        means = image.mean(axis=(0, 1))
        center = means @ [0.299, 0.587, 0.114] if values[1] else means
        image = center + (image - center) * values[0]
    elif kind == ColorStepKind.HSV:
        for index in np.ndindex(image.shape[:2]):
            h, s, v = colorsys.rgb_to_hsv(*image[index])
            image[index] = colorsys.hsv_to_rgb((h + values[0]) % 1, min(1, s * values[1]), min(1, v * values[2]))
    elif kind == ColorStepKind.SCALE:
        image[..., int(values[0])] = image[..., int(values[0])] * values[1] + values[2]
    elif kind == ColorStepKind.FILL:
        x0, y0, x1, y1 = values[2:6].astype(int)
        image[y0:y1, x0:x1, int(values[0])] = values[1]
    elif kind == ColorStepKind.SOLARIZE:
        image = np.where(np.rint(image * 255) >= values[0] * 255, 1 - image, image)
    elif kind == ColorStepKind.POSTERIZE:
        image = np.rint(image * 255) // values[0] * values[0] / 255
    elif kind == ColorStepKind.GAMMA:
        image = image.clip(0) ** values[0]
    elif kind == ColorStepKind.NOISE:
        first_seed, second_seed, x0, y0, x1, y1 = map(int, values[:6])
        noise = values[6] + values[7] * generate_reference_noise(image.shape, first_seed, second_seed)
        image[y0:y1, x0:x1] = (noise if values[8] else image + noise)[y0:y1, x0:x1]
    return image
