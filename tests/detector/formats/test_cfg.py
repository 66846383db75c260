import pytest

from feedframe.detector.formats.cfg_parser import parse_cfg
from feedframe.detector.models.coco_names import COCO_NAMES
from feedframe.detector.models.yolov3_tiny import build_yolov3_tiny_cfg
from feedframe.ops.errors import InputError
from tests.support.darknet_files import SMALL_CFG


@pytest.mark.parametrize(
    ("name", "layer_count", "grid_widths", "scales", "new_coords", "diou_beta"),
    [
        ("yolov3-tiny", 24, [13, 26], [1, 1], False, None),
        ("yolov3-tiny_3l", 31, [19, 38, 76], [1, 1, 1], False, None),
        ("yolov3", 107, [13, 26, 52], [1, 1, 1], False, None),
        ("yolov3-spp", 114, [19, 38, 76], [1, 1, 1], False, None),
        ("yolov4-tiny", 38, [13, 26], [1.05, 1.05], False, 0.6),
        ("yolov4", 162, [76, 38, 19], [1.2, 1.1, 1.05], False, 0.6),
        ("yolov4-csp", 175, [64, 32, 16], [2, 2, 2], True, 0.6),
        ("yolov7-tiny", 99, [52, 26, 13], [2, 2, 2], True, 0.6),
        ("yolo-fastest-1.1", 131, [10, 20], [1, 1], False, 0.6),
    ],
)
def test_published_cfgs_parse_to_expected_networks(data, name, layer_count, grid_widths, scales, new_coords, diou_beta):
    network = parse_cfg((data / "models" / f"{name}.cfg").read_text(), name)
    assert len(network.layers) == layer_count
    assert [head.shape.width for head in network.heads] == grid_widths
    assert [head.scale_x_y for head in network.heads] == scales
    assert {(head.new_coords, head.diou_beta) for head in network.heads} == {(new_coords, diou_beta)}


def test_built_in_network_and_names_match_darknet(data):
    stock = parse_cfg((data / "models" / "yolov3-tiny.cfg").read_text(), "stock")
    assert parse_cfg(build_yolov3_tiny_cfg(80), "built in") == stock
    assert list(COCO_NAMES) == (data / "models" / "coco.names").read_text().splitlines()


def test_size_overrides_cfg_input_size():
    network = parse_cfg(build_yolov3_tiny_cfg(1), "tiny", size=(384, 640))
    assert [head.shape for head in network.heads] == [(18, 12, 20), (18, 24, 40)]


def test_size_incompatible_with_route_is_rejected():
    with pytest.raises(InputError, match=r"tiny, line \d+: \[route\] .* 3x400x400; .* multiples of 32"):
        parse_cfg(build_yolov3_tiny_cfg(1), "tiny", size=(400, 400))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", " \t\r\n\r\n"),
        ("=", " = "),
        ("activation=leaky", "activation=leaky # or mish\n; a comment"),
        ("[maxpool]", "[max] # halves twice"),
        ("20,10", "20.0,10,"),
        ("height=32", "height=32\nmosaic=1\npolicy=steps"),
        ("num=3", "num=3\njitter=.3\niou_loss=ciou\nnms_kind=default"),
        ("filters=8", "filters=8\nfilters=99\nantialiasing=0\nstopbackward=1"),
    ],
)
def test_formatting_and_no_op_keys_do_not_change_network(old, new):
    assert parse_cfg(SMALL_CFG.replace(old, new), "a") == parse_cfg(SMALL_CFG, "b")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[reorg]", r"line 11: \[reorg\] is not a supported layer"),
        ("[maxpool]", "[scale_channels]\nfrom=-1\n[maxpool]", "line 12: from=-1 needs an output of 8x1x1 .* 8x16x32"),
        ("[maxpool]", "[avgpool]\n[sam]\nfrom=-2\n[maxpool]", "line 13: from=-2 needs an output of 8x16x32 .* 8x1x1"),
        ("[maxpool]", "[shortcut]\nfrom=-1,0\n[maxpool]", "line 12: from=-1,0 must refer to one layer"),
        ("pad=1", "pad=1\nantialiasing=1", "line 10: antialiasing=1 is not supported"),
        ("pad=1", "pad=1\nstride_x=1", "line 10: stride_x=1 is not supported"),
        ("leaky", "leeky", "line 10: activation=leeky is not supported; choose from linear, leaky"),
        ("filters=8", "filters=eight", "line 6: filters=eight is not numeric"),
        ("filters=8", "filters=8.5", "line 6: filters=8.5 must be an integer"),
        ("filters=8", "filters=inf", "line 6: filters=inf is not finite"),
        ("filters=8", "filters 8", "line 6: expected"),
        ("filters=8", "filters=8\ngroups=2", "line 7: groups=2 must divide the 3 channels"),
        ("size=3", "size=300", "line 7: size=300 is above the limit of 255"),
        ("width=64", "width=4000000000", "too large; .* values for an input"),
        ("filters=8", "filters=100000000", "too large; .* weights"),
        ("[maxpool]", "[dropout]\n" * 1024 + "[maxpool]", "1,028 layers, and the limit is 1,024"),
        ("[maxpool]", "#" * 2**20, "may have at most 1,048,576 characters"),
        ("stride=2", "stride=0", "line 8: stride=0 must be at least 1"),
        ("size=1", "size=9", r"line 14: \[convolutional\] has an empty output"),
        ("width=64\n", "", r"line 1: \[net\] is missing the key width"),
        ("width=64", "width=64\nchannels=4", "line 3: channels=4 is not supported"),
        ("classes=2", "classes=3", "line 22: classes=3 needs filters=16 in the previous layer, not 14"),
        ("classes=2", "classes=2\nscale_x_y=1,05", "line 23: scale_x_y=1,05 must be one number"),
        ("mask=1,2", "mask=2,3", "line 19: mask=2,3 must contain anchor indices from 0 to 2"),
        ("num=3", "num=4", "line 20: anchors=.* must be 4 pairs"),
        ("[maxpool]", "[route]\nlayers=-2\n[maxpool]", "line 12: layers=-2 must refer to layers before"),
        ("classes=2", "classes=2\n[upsample]", r"line 23: \[upsample\] reads the output of a \[yolo\]"),
        ("[net]\n", "", r"line 1: expected \[net\]"),
        (SMALL_CFG[SMALL_CFG.index("[yolo]") :], "", r"no \[yolo\] section"),
        (SMALL_CFG, "", r"starts with a \[net\]"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_cfg_is_rejected_with_file_and_line(old, new, message):
    with pytest.raises(InputError, match=f"^my.cfg.*{message}"):
        parse_cfg(SMALL_CFG.replace(old, new), "my.cfg")
