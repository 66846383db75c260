import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from feedframe.ops import InputError, conv2d
from feedframe.ops.convolution import amx
from feedframe.ops.convolution.base import Window
from feedframe.ops.convolution.direct import DirectConvolution
from feedframe.ops.convolution.epilogue import Epilogue
from feedframe.ops.convolution.feature_map import Border, FeatureMap
from feedframe.ops.convolution.parameterless_layers import (
    ActivationKind,
    create_activation_tasks,
    create_max_pool_tasks,
)
from feedframe.ops.convolution.rgb import RgbConvolution
from feedframe.ops.convolution.task_scheduler import Schedule
from feedframe.ops.convolution.winograd import WINDOW, WinogradConvolution
from feedframe.ops.runtime.thread_pool import get_shared_thread_pool

lengths = st.integers(1, 23)
channel_counts = st.sampled_from([1, 3, 7, 16, 17, 32, 45, 64, 130, 255])
slopes = st.sampled_from([1.0, 0.1, 0.0])


def create_random_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def create_feature_map(values, border, **options):
    result = FeatureMap.zeros(values.shape, border, **options)
    result.values[...] = values
    return result


def to_torch(nhwc):
    return torch.from_numpy(nhwc).double().permute(0, 3, 1, 2)


def to_float64_tensors(*arrays):
    return [torch.from_numpy(array).double() for array in arrays]


def assert_matches_torch(convolution, kernels, images, thread_count, tolerance):
    window, epilogue = convolution.window, convolution.epilogue
    settings = window.stride, window.padding, window.dilation
    scale = 255 if images.dtype == np.int16 else 1
    expected = F.conv2d(to_torch(images) / scale, *to_float64_tensors(kernels, epilogue.biases), *settings)
    expected = F.max_pool2d(F.leaky_relu(expected, epilogue.slope), 2 if epilogue.is_pooled else 1)

    source = create_feature_map(
        images, convolution.border, is_unpadded=not convolution.needs_vectors, dtype=images.dtype
    )
    target = FeatureMap.zeros(convolution.compute_output_shape(source), Border(1, 4))
    Schedule([convolution.create_tasks(source, target, thread_count)]).run(get_shared_thread_pool(thread_count))
    np.testing.assert_allclose(target.values, expected.permute(0, 2, 3, 1), atol=tolerance)
    actual = target.values.copy()
    target.values[...] = 0
    assert not target.storage.any(), "the border and the padded channels must stay zero"
    return actual


def create_unit_kernels(filter_count, channel_count, size):
    """Return kernels whose outputs have unit variance, which the tolerances assume."""
    return create_random_array(filter_count, channel_count, *size) / np.float32(np.sqrt(channel_count * np.prod(size)))


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def has_valid_output(window, shape, is_pooled=False):
    lengths = [window.compute_output_length(shape[1 + axis], axis) for axis in (0, 1)]
    return min(lengths) > 0 and not (is_pooled and (lengths[0] % 2 or lengths[1] % 2))


shapes = st.tuples(st.integers(1, 3), lengths, lengths, channel_counts)
windows = st.builds(Window, integer_pairs(1, 4), integer_pairs(1, 3), integer_pairs(0, 3), integer_pairs(1, 2))
thread_counts = st.integers(1, 4)
parametrize_precision = pytest.mark.parametrize(("is_quantized", "tolerance"), [(False, 5e-5), (True, 0.01)])


@parametrize_precision
@given(shapes, channel_counts, slopes, st.booleans(), thread_counts)
def test_winograd_matches_torch(is_quantized, tolerance, shape, filter_count, slope, pooled, thread_count):
    shape = (shape[0], 2 * shape[1], 2 * shape[2], shape[3]) if pooled else shape
    kernels = create_unit_kernels(filter_count, shape[3], (3, 3))
    convolution = WinogradConvolution(
        kernels, Epilogue(create_random_array(filter_count), slope, pooled), is_quantized=is_quantized
    )
    assert_matches_torch(convolution, kernels, create_random_array(*shape), thread_count, tolerance)


@parametrize_precision
@given(shapes, channel_counts, windows, slopes, thread_counts)
def test_direct_matches_torch(is_quantized, tolerance, shape, filter_count, window, slope, thread_count):
    assume(has_valid_output(window, shape))
    kernels = create_unit_kernels(filter_count, shape[3], window.size)
    epilogue = Epilogue(
        create_random_array(filter_count), slope, is_pooled=has_valid_output(window, shape, is_pooled=True)
    )
    convolution = DirectConvolution(kernels, window, epilogue, is_quantized=is_quantized)
    assert_matches_torch(convolution, kernels, create_random_array(*shape), thread_count, tolerance)


@pytest.mark.parametrize("is_quantized", [False, True])
@given(shapes, channel_counts, integer_pairs(1, 2), slopes, thread_counts)
def test_rgb_convolution_matches_torch(is_quantized, shape, filter_count, stride, slope, thread_count):
    window, kernels = Window((3, 3), stride, (1, 1)), create_unit_kernels(filter_count, 3, (3, 3))
    epilogue = Epilogue(
        create_random_array(filter_count), slope, is_pooled=has_valid_output(window, shape, is_pooled=True)
    )
    pixels = np.random.default_rng(shape).integers(0, 256, (*shape[:3], 3), np.int16)
    images = pixels if is_quantized else pixels / np.float32(255)
    assert_matches_torch(
        RgbConvolution(kernels, window, epilogue, is_quantized=is_quantized), kernels, images, thread_count, 3e-4
    )


@parametrize_precision
@given(st.integers(0, 999), channel_counts, integer_pairs(1, 2), st.booleans(), thread_counts)
def test_outlier_in_uniform_area_is_not_skipped(
    is_quantized, tolerance, seed, filter_count, stride, pooled, thread_count
):
    rng, epilogue = np.random.default_rng(seed), Epilogue(create_random_array(filter_count), 0.1, pooled)

    def create_image_with_outliers(channel_count):
        pixels = np.full((2, 24, 44, channel_count), 128, np.int16)
        pixels.flat[rng.integers(pixels.size, size=6)] = 255
        return pixels

    kernels = create_unit_kernels(filter_count, 20, (3, 3))
    winograd = WinogradConvolution(kernels, epilogue, is_quantized=is_quantized)
    assert_matches_torch(winograd, kernels, create_image_with_outliers(20) / np.float32(255), thread_count, tolerance)
    kernels = create_unit_kernels(filter_count, 3, (3, 3))
    rgb_convolution = RgbConvolution(kernels, Window((3, 3), stride, (1, 1)), epilogue, is_quantized=is_quantized)
    assert_matches_torch(
        rgb_convolution,
        kernels,
        create_image_with_outliers(3) if is_quantized else create_image_with_outliers(3) / np.float32(255),
        thread_count,
        tolerance,
    )


@pytest.mark.skipif(not amx.is_permitted(), reason="needs AMX")
@given(shapes, st.sampled_from([120, 192, 512]), st.sampled_from([64, 255]), windows, thread_counts)
def test_amx_and_vector_kernels_are_bitwise_equal(shape, channel_count, filter_count, window, thread_count):
    assume(has_valid_output(window, shape))
    images, epilogue = create_random_array(*shape[:3], channel_count), Epilogue(create_random_array(filter_count), 0.1)
    for size, create_convolution in (
        ((3, 3), lambda kernels: WinogradConvolution(kernels, epilogue, is_quantized=True)),
        (window.size, lambda kernels: DirectConvolution(kernels, window, epilogue, is_quantized=True)),
    ):
        kernels = create_unit_kernels(filter_count, channel_count, size)
        with mock.patch.object(amx, "is_permitted", return_value=False):
            vector_convolution = create_convolution(kernels)
        amx_convolution = create_convolution(kernels)
        assert amx_convolution.parameters.is_split and not vector_convolution.parameters.is_split
        np.testing.assert_array_equal(
            *(
                assert_matches_torch(convolution, kernels, images, thread_count, 0.02)
                for convolution in (amx_convolution, vector_convolution)
            )
        )


@pytest.mark.parametrize(("channel_count", "copy_count"), [(1, 1), (2, 1), (16, 1), (100, 1), (2048, 1), (2048, 16)])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-12, 1, 1e12])
@pytest.mark.parametrize("pattern", ["flat", "alternating", "spike"])
def test_int16_sums_cannot_overflow(channel_count, copy_count, magnitude, pattern):
    """Inputs parallel to the weights attain the Cauchy-Schwarz bound."""
    direction = {
        "flat": np.ones(channel_count),
        "alternating": (-1) ** np.arange(channel_count),
        "spike": np.eye(channel_count)[0],
    }
    vector = direction[pattern].astype(np.float32)
    signs = np.array([[1, 1, 1], [1, -1, 1]], np.float32)
    kernels = np.einsum("fy,fx,c,s->fscyx", signs, signs, vector, np.float32([1, -1])).reshape(4, channel_count, 3, 3)
    kernels = np.tile(kernels, (copy_count, 1, 1, 1))  # AMX is used only for wide panels.
    checkerboard = (-1) ** np.add.outer(np.arange(7), np.arange(9))
    images = (np.stack([np.ones((7, 9)), checkerboard])[..., None] * vector * magnitude).astype(np.float32)
    epilogue, max_output = (Epilogue(np.zeros(len(kernels), np.float32)), 9 * (vector @ vector) * max(magnitude, 1e-15))
    for convolution in (
        WinogradConvolution(kernels, epilogue, is_quantized=True),
        DirectConvolution(kernels, WINDOW, epilogue, is_quantized=True),
    ):
        # A wrapped sum would be off by twice the largest output.
        assert_matches_torch(convolution, kernels, images, 1, 0.02 * max_output)


@given(shapes, windows, st.sampled_from([1, 2, 3, 19, 40]), st.sampled_from([1, 1, 2, 24]), st.booleans())
def test_conv2d_matches_torch(shape, window, group_count, filters_per_group, is_depthwise):
    assume(has_valid_output(window, shape))
    channels_per_group = 1 if is_depthwise else shape[3] % 20 + 1
    images = create_random_array(shape[0], group_count * channels_per_group, *shape[1:3])
    kernels = create_unit_kernels(group_count * filters_per_group, channels_per_group, window.size)
    settings = window.stride, window.padding, window.dilation, group_count
    expected = F.conv2d(*to_float64_tensors(images, kernels, create_random_array(len(kernels))), *settings)
    np.testing.assert_allclose(
        conv2d(images, kernels, create_random_array(len(kernels)), *settings), expected, atol=5e-5
    )


@pytest.mark.parametrize("channel_count, size, padding", [(3, 3, 1), (16, 1, 0), (32, 3, 1)])
def test_conv2d_cache_reflects_new_inputs_and_mutated_weights(channel_count, size, padding):
    kernels, bias = create_unit_kernels(20, channel_count, (size, size)), create_random_array(20)
    actual, expected = [], []
    for call_index, images in enumerate(create_random_array(6, 1, channel_count, 50, 50)):
        kernels[0] += call_index == 2
        bias[-1] += call_index == 4
        actual.append(conv2d(images, kernels, bias, padding=padding))
        expected.append(F.conv2d(*to_float64_tensors(images, kernels, bias), padding=padding))
    np.testing.assert_allclose(actual, np.array(expected), atol=5e-4)


def test_conv2d_does_not_retain_large_results():
    images, kernels = np.ones((2, 3, 400, 400), np.float32), np.ones((64, 3, 1, 1), np.float32)
    conv2d(images[..., :8], kernels)  # Compile first, since compilation allocates memory.
    tracemalloc.start()
    result_bytes = conv2d(images, kernels).nbytes
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes > result_bytes > 64 << 20 and retained_bytes < 1 << 20


def test_conv2d_is_thread_safe_with_shared_weights():
    inputs, kernels = create_random_array(200, 1, 16, 12, 12), create_unit_kernels(16, 16, (3, 3))
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda images: conv2d(images, kernels, padding=1)[0], inputs))
    np.testing.assert_allclose(actual, F.conv2d(*to_float64_tensors(inputs[:, 0], kernels), padding=1), atol=5e-5)


def test_conv2d_matches_ggml_test_vector_and_rejects_invalid_shapes():
    images = np.arange(1, 17).reshape(1, 1, 2, 8)
    assert conv2d(images, [[[[1, 2], [3, 4]]]]).tolist() == [[[[72, 82, 92, 102, 112, 122, 132]]]]
    with pytest.raises(InputError, match="do not match 1 channels"):
        conv2d(images, np.ones((4, 2, 1, 1)))
    with pytest.raises(InputError, match="exceeds 2 x 8"):
        conv2d(images, np.ones((1, 1, 3, 3)))


@given(shapes, st.integers(1, 5), st.integers(1, 3), thread_counts)
def test_max_pool_ignores_padding(shape, size, stride, thread_count):
    images = create_random_array(*shape) - 10
    leading_padding = (size - 1) // 2
    padded = F.pad(to_torch(images), (leading_padding, size - 1 - leading_padding) * 2, value=-np.inf)
    expected = F.max_pool2d(padded, size, stride)
    target = FeatureMap.zeros((shape[0], *expected.shape[2:], shape[3]), Border(1, 1))
    source = create_feature_map(images, Border(1, 4))
    Schedule([create_max_pool_tasks(source, target, size, stride, size - 1, thread_count)]).run()
    np.testing.assert_array_equal(target.values, expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize(("name", "function"), [("LOGISTIC", torch.sigmoid), ("SWISH", F.silu), ("MISH", F.mish)])
def test_activations_match_torch(name, function):
    values = np.concatenate([np.linspace(-30, 30, 1994), [-1e4, -200, -88, 88, 200, 1e4]], dtype=np.float32)
    target = create_feature_map(values.reshape(2, 5, 8, 25), Border(1, 1))
    Schedule([create_activation_tasks(target, target, ActivationKind[name], 2)]).run()
    np.testing.assert_allclose(target.values.ravel(), function(*to_float64_tensors(values)), rtol=1e-6, atol=1e-20)
    target.values[...] = 0
    assert not target.storage.any()


def test_feature_map_without_required_border_is_rejected():
    convolution = WinogradConvolution(create_random_array(16, 16, 3, 3), Epilogue(create_random_array(16)))
    source, target = (FeatureMap.zeros((1, 8, 8, 16), Border()) for _ in range(2))
    with pytest.raises(ValueError, match="expected a feature map"):
        convolution.create_tasks(source, target)
