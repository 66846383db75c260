"""Builds small datasets on disk."""

import json
import zipfile

from PIL import Image

YAML = "train: images\nnames: [cat, dog]\n"
ROW = "1 0.5 0.5 0.2 0.4\n"
BOX = [40, 15, 60, 35]
"""`ROW` in pixels."""


def write_files(root, files):
    """Write each value of `files`: str and bytes verbatim, a dict as JSON, and None as a 100 x 50 image."""
    for index, (name, content) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 50), (index * 20 % 256, 0, 0)).save(path)
        else:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_yolo_dataset(root, rows=ROW, **extra_files):
    return write_files(root, {"data.yaml": YAML, "images/a.jpg": None, "labels/a.txt": rows} | extra_files)


def format_voc_object(box):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    return f"<bndbox>{''.join(f'<{tag}>{side}</{tag}>' for tag, side in corners)}</bndbox>"


def format_voc_annotation(*objects, size=(100, 50), filename="a.jpg"):
    """The first object is on line 2."""
    header = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    body = "".join(
        f"<object>{''.join(extra_elements)}<name>{name}</name>{format_voc_object(box)}</object>\n"
        for name, box, *extra_elements in objects
    )
    return f"<annotation>{header}\n{body}</annotation>"


def build_coco_dataset(categories, *objects, image_id=1):
    return {
        "images": [{"id": image_id, "file_name": "a.jpg", "width": 100, "height": 50}],
        "categories": [{"id": id_, "name": name} for id_, name in categories.items()],
        "annotations": [{"image_id": image_id, "bbox": [40, 15, 20, 20]} | item for item in objects],
    }


def format_cvat_image(name, *shapes, subset=None):
    subset_attribute = f' subset="{subset}"' if subset else ""
    body = "".join(f"{shape}\n" for shape in shapes)
    return f'<image id="0" name="{name}"{subset_attribute} width="100" height="50">\n{body}</image>'


def format_cvat(*images, labels=("cat",)):
    """The first shape is on line 2."""
    label_elements = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in labels)
    meta = f"<version>1.1</version><meta><task><labels>{label_elements}</labels></task></meta>"
    return f"<annotations>{meta}{''.join(images)}</annotations>"


def format_labelme(*shapes, image_path="a.jpg"):
    """Each shape is (label, shape_type, points), and optionally a dict of extra keys."""
    return {
        "version": "5.5.0",
        "shapes": [
            {"label": label, "points": points, "group_id": None, "shape_type": shape_type} | dict(*extras)
            for label, shape_type, points, *extras in shapes
        ],
        "imagePath": image_path,
        "imageData": None,
        "imageHeight": 50,
        "imageWidth": 100,
    }


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def get_boxes(frame):
    return [row["boxes"].astype(float).round(3).tolist() for row in frame]


def get_class_names(frame):
    return [[frame.classes[label] for label in row["labels"]] for row in frame]


def save_rotated_image(path):
    """Save a 100 x 50 image whose EXIF orientation rotates it to 50 x 100."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 50)).save(path, exif=exif)


def read_directory_contents(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [root, *root.rglob("*")]}
