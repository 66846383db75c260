"""Scores a YOLOX export with onnxruntime, OpenCV and pycocotools, without any of Feedframe's code."""

import cv2
import numpy as np
import onnxruntime
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIZE = 416


def compute_reference_ap(model_path, annotation_path, image_directory, image_ids):
    session, truth = onnxruntime.InferenceSession(model_path), COCO(annotation_path)
    category_ids = sorted(truth.getCatIds())
    cells = np.array([(x, y, step) for step in (8, 16, 32) for y in range(SIZE // step) for x in range(SIZE // step)])
    results = []
    for image_id in image_ids:
        image = cv2.imread(image_directory / truth.imgs[image_id]["file_name"])
        height, width = image.shape[:2]
        ratio = min(SIZE / height, SIZE / width)
        resized = cv2.resize(image, (int(width * ratio), int(height * ratio)))
        canvas = np.full((SIZE, SIZE, 3), 114, np.float32)
        canvas[: resized.shape[0], : resized.shape[1]] = resized
        rows = session.run(None, {"images": canvas.transpose(2, 0, 1)[None]})[0][0]
        sizes = np.exp(rows[:, 2:4]) * cells[:, 2:] / ratio
        boxes = np.hstack([(rows[:, :2] + cells[:, :2]) * cells[:, 2:] / ratio - sizes / 2, sizes])
        scores = rows[:, 4:5] * rows[:, 5:]
        indices, labels = np.nonzero(scores > 0.001)
        boxes, scores = boxes[indices], scores[indices, labels]
        retained = cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), labels.tolist(), 0, 0.45)
        for index in sorted(retained, key=lambda index: -scores[index])[:100]:
            start, end = (np.clip(point, 0, (width, height)) for point in boxes[index].reshape(2, 2).cumsum(axis=0))
            result = {"bbox": [*start, *(end - start)], "score": scores[index]}
            results.append({"image_id": image_id, "category_id": category_ids[labels[index]], **result})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.params.imgIds = list(image_ids)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]
