import numpy as np
import pytest

from feedframe.detector.models.loader import load_model
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG, create_small_weights, write_small_model, write_weights

SMALL_FILE_SIZE = 20 + 4 * (8 * 31 + 14 * 9)


@pytest.fixture
def weights_path(tmp_path):
    return write_small_model(tmp_path)


@pytest.mark.parametrize("version", [(0, 1, 0), (0, 2, 5), (1, 0, 0)])
def test_weights_are_read_in_darknet_order_for_each_header_version(weights_path, version):
    weights = load_model(write_weights(weights_path, np.arange(374), version)).weights
    assert [vector[0] for vector in (weights[0].biases, *weights[0].batch_norm)] == [0, 8, 16, 24]
    np.testing.assert_array_equal(weights[0].kernels, np.arange(32, 248).reshape(8, 3, 3, 3))
    np.testing.assert_array_equal(weights[2].biases, np.arange(248, 262))
    np.testing.assert_array_equal(weights[2].kernels, np.arange(262, 374).reshape(14, 8, 1, 1))


@pytest.mark.parametrize(
    ("values", "file_size", "advice"),
    [
        (create_small_weights()[:-1], SMALL_FILE_SIZE - 4, "is truncated"),
        (np.append(create_small_weights(), 0), SMALL_FILE_SIZE + 4, "has extra bytes"),
        (create_small_weights(classes=7), SMALL_FILE_SIZE + 360, "would match classes=7"),
    ],
)
def test_wrong_file_size_is_rejected_with_both_sizes(weights_path, values, file_size, advice):
    message = f"small.weights: expected {SMALL_FILE_SIZE:,} bytes for .*small.cfg .* found {file_size:,}; it {advice}"
    with pytest.raises(InputError, match=message):
        load_model(write_weights(weights_path, values))


@pytest.mark.parametrize(
    ("index", "value", "cause"),
    [(40, np.nan, "layer 0 contains NaN"), (-1, np.inf, "layer 2 contains NaN"), (24, -1, "negative variance")],
)
def test_invalid_weight_values_are_rejected(weights_path, index, value, cause):
    values = create_small_weights()
    values[index] = value
    with pytest.raises(InputError, match=f"small.weights: .*{cause}"):
        load_model(write_weights(weights_path, values))


@pytest.mark.parametrize(("content", "cause"), [(b"", "too short"), (b"<!DOCTYPE html>", "not darknet")])
def test_non_weights_file_is_rejected(weights_path, content, cause):
    weights_path.write_bytes(content)
    with pytest.raises(InputError, match=f"small.weights: .*{cause}"):
        load_model(weights_path)


def test_class_count_is_inferred_from_file_size_without_cfg(tmp_path):
    # Each class has three filters with biases in each head, whose inputs have 512 and 256 channels.
    model = load_model(write_weights(tmp_path / "custom.weights", np.zeros(8_858_734 - 77 * 3 * (513 + 257))))
    assert model.names == ("0", "1", "2")
    assert [head.mask for head in model.network.heads] == [(3, 4, 5), (0, 1, 2)]


def test_bom_and_crlf_are_accepted(weights_path):
    expected_network = load_model(weights_path).network
    weights_path.with_suffix(".cfg").write_text(SMALL_CFG, encoding="utf-8-sig", newline="\r\n")
    weights_path.with_suffix(".names").write_text("café au lait \n\n개\n\n", encoding="utf-8-sig", newline="\r\n")
    model = load_model(weights_path)
    assert (model.network, model.names) == (expected_network, ("café au lait", "개"))


def test_names_argument_overrides_names_file(weights_path):
    weights_path.with_suffix(".names").write_text("a\nb\n")
    assert load_model(weights_path, names=["c", "d"]).names == ("c", "d")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a\nb\nc\n", "found 3 class names, but the network has 2"), ("a\nb".encode("utf-16"), "not UTF-8")],
)
def test_invalid_names_file_is_rejected(weights_path, content, cause):
    weights_path.with_suffix(".names").write_bytes(content)
    with pytest.raises(InputError, match=f"small.names: {cause}"):
        load_model(weights_path)


@pytest.mark.parametrize("option", [{"mask": (0,)}, {"mask": (2, 3)}, {"size": 0}, {"size": (32, 32, 3)}])
def test_invalid_mask_or_size_is_rejected(weights_path, option):
    with pytest.raises(InputError, match=f"^{next(iter(option))} must"):
        load_model(weights_path, **option)


@pytest.fixture
def pretrained_path(data):
    return data / "models" / "yolov3-tiny.weights"


def test_pretrained_weights_override_stock_cfg_mask(pretrained_path, caplog):
    assert load_model(pretrained_path).network.heads[1].mask == (1, 2, 3)
    assert len(caplog.messages) == 1
    assert "mask 1,2,3" in caplog.messages[0]


def test_explicit_mask_takes_precedence_without_warning(pretrained_path, caplog):
    assert load_model(pretrained_path, mask=[0, 1, 2]).network.heads[1].mask == (0, 1, 2)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("transform", "mask"),
    [(lambda values: values.astype(np.float16), (1, 2, 3)), (lambda values: values * 1.002, (0, 1, 2))],
    ids=["float16", "fine-tuned"],
)
def test_pretrained_weights_are_recognized_in_float16_but_not_after_fine_tuning(
    pretrained_path, tmp_path, transform, mask
):
    copy_path = write_weights(tmp_path / "copy.weights", transform(np.fromfile(pretrained_path, "<f4", offset=20)))
    assert load_model(copy_path).network.heads[1].mask == mask
