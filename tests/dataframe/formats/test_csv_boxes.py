"""CSV files of boxes. Every image is 100 pixels wide and 50 high."""

import pytest

from feedframe.dataframe import DataFrame
from feedframe.dataframe.formats import list_splits
from feedframe.ops import InputError
from tests.support.dataset_files import BOX, write_files, write_yolo_dataset

XYXY_HEADER = "file,class,xmin,ymin,xmax,ymax\n"
OPEN_IMAGES_HEADER = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"


@pytest.fixture
def load_table(tmp_path):
    def write_and_load(table, **options):
        return DataFrame.from_annotations(write_files(tmp_path, {"boxes.csv": table, "a.jpg": None}), **options)

    return write_and_load


def get_first_boxes(frame):
    return frame[0]["boxes"].astype(float).round(3).tolist()


@pytest.mark.parametrize(
    "table",
    [
        XYXY_HEADER + "a.jpg,cat,60,35,40,15",
        XYXY_HEADER + 'a.jpg,cat,"40,0",15,"60,00",35',
        "Export, v2\n\n" + XYXY_HEADER + "a.jpg,cat,040,15,6e1,35.0",
        "file,x,y,w,h\na.jpg,60,35,-20,-20",
        'file,bbox\na.jpg,"[40, 15, 20, 20]"',
        "file;box width;x;y;box height\na.jpg;20;40;15;20",
        "bbox\tfile\n40 15 20 20\ta.jpg\n[]\ta.jpg",
        OPEN_IMAGES_HEADER + "a,xclick,/m/01yrx,1,0.4,0.6,0.3,0.7,-1",
        OPEN_IMAGES_HEADER + "a,xclick,/m/01yrx,1,40,60,15,35,0",
    ],
)
def test_box_representations_parse_to_the_same_corners(load_table, table):
    assert get_first_boxes(load_table(table)) == [BOX]


def test_box_cell_is_xyxy_if_xywh_exceeds_the_image(load_table):
    assert get_first_boxes(load_table('file,bbox\na.jpg,"(50, 15, 90, 45)"')) == [[50, 15, 90, 45]]


def test_global_wheat_header_implies_xywh(load_table):
    table = 'image_id,width,height,bbox,source\na,100,50,"[10.0, 5.0, 30.0, 20.0]",usask_1'
    assert get_first_boxes(load_table(table)) == [[10, 5, 40, 25]]


def test_open_images_display_names_and_group_flags_are_read(load_table, tmp_path):
    descriptions = "LabelName,DisplayName\n/m/01yrx,Cat\n/m/1,Mouse\n/m/2,Mouse\n"
    write_files(tmp_path, {"oidv7-class-descriptions-boxable.csv": descriptions})
    rows = "a,xclick,/m/01yrx,1,0.4,0.6,0.3,0.7,0\na,xclick,/m/1,1,0,1,0,1,1\n"
    frame = load_table(OPEN_IMAGES_HEADER + rows)
    assert (frame.classes, get_first_boxes(frame)) == (["Cat", "Mouse (/m/1)"], [BOX])
    assert frame.annotations.crowd.tolist() == [False, True] and not frame.annotations.difficult.any()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('file,bbox\na.jpg,"[10, 5, 30, 20]"', "both as xyxy and as xywh.*box_format="),
        ('file,bbox\na.jpg,"[90, 5, 30, 20]"', "neither.*box_format="),
        ('file,bbox\n\na.jpg,"[10, 5, 30]"', "line 3: a box has four numbers"),
        ("file,x,y,w,h\na.jpg,0.5,0.5,0.2,0.4", "normalized_cxcywh.*box_format="),
        (XYXY_HEADER + 'a.jpg,cat,"40,125",15,60,35', r"line 2: '40,125'.*\(decimal=, --decimal\)$"),
        (XYXY_HEADER.replace(",", ";") + "a.jpg;cat;40,5;15;60;35\na.jpg;cat;?;1;2;3", r"line 3: '\?' is not"),
    ],
)
def test_ambiguous_or_invalid_boxes_are_rejected(load_table, table, message):
    with pytest.raises(InputError, match=message):
        load_table(table)


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ('file,bbox\na.jpg,"[10, 5, 30, 20]"', {"box_format": "xyxy"}, [10, 5, 30, 20]),
        ('file,bbox\na.jpg,"[10, 5, 30, 20]"', {"box_format": "xywh"}, [10, 5, 40, 25]),
        ("file,x,y,w,h\na.jpg,0.5,0.5,0.2,0.4", {"box_format": "normalized_cxcywh"}, BOX),
        (XYXY_HEADER + 'a.jpg,cat,"40,125",15,60,35', {"decimal": ","}, [40.125, 15, 60, 35]),
        ("file x y w h\na.jpg 40 15 20 20", {"delimiter": " "}, BOX),
    ],
)
def test_options_disambiguate_tables(tmp_path, table, options, expected):
    path = write_files(tmp_path, {"boxes.csv": table, "a.jpg": None}) / "boxes.csv"
    assert get_first_boxes(DataFrame.from_annotations(path, **options)) == [expected]
    assert list_splits(path, **options) == ["all"]


def test_invalid_and_inapplicable_options_are_rejected(load_table, tmp_path):
    with pytest.raises(InputError, match=r"box_format.*'yxyx'"):
        load_table(XYXY_HEADER + "a.jpg,cat,1,2,3,4", box_format="yxyx")
    with pytest.raises(InputError, match="box_format applies only to a CSV"):
        DataFrame.from_annotations(write_yolo_dataset(tmp_path / "yolo"), box_format="xyxy")


def test_headerless_file_error_recommends_no_from_csv_argument(tmp_path):
    write_files(tmp_path, {"boxes.csv": "cat,20,10,40,30,a.jpg,200,100\n"})
    with pytest.raises(InputError, match=r"line 1 holds data[^=]*add a header[^=]*$"):
        DataFrame.from_annotations(tmp_path / "boxes.csv")
