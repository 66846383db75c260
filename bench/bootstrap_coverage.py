"""Measures how often the intervals of `compare` contain the true difference: `python -m bench.bootstrap_coverage`.

The population is synthetic: scene difficulty is shared by an image's objects and by both detectors, and class
frequencies follow Zipf's law. The true difference is that on the whole population.
"""

import argparse
from collections import defaultdict

import numpy as np

from feedframe.detector.evaluation.bootstrap import (
    WeightedScorer,
    compute_interval,
    resample_differences,
    summarize_aps,
)
from feedframe.detector.evaluation.coco_metrics import Outcomes
from feedframe.detector.evaluation.comparison import MIN_INTERVAL_IMAGES

_POPULATION_SIZE = 100_000
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)[:, None]
_SKILLS = (0.0, 0.25)


def simulate_outcomes(rng: np.random.Generator, image_count: int, class_count: int) -> list[Outcomes]:
    """Return the outcomes of two detectors on the same new images."""
    frequencies = 1 / np.arange(1, class_count + 1)
    group_images = np.repeat(np.arange(image_count), rng.poisson(2, image_count))
    group_labels = rng.choice(class_count, len(group_images), p=frequencies / frequencies.sum())
    group_sizes = rng.geometric(0.5, len(group_images))
    images, labels = np.repeat(group_images, group_sizes), np.repeat(group_labels, group_sizes)
    ease = 0.7 * rng.normal(size=image_count)[images] + 0.7 * rng.normal(size=len(images))
    outcomes = []
    for skill in _SKILLS:
        quality = ease + skill + 0.4 * rng.normal(size=image_count)[images] + 0.5 * rng.normal(size=len(images))
        ious = 1 / (1 + np.exp(-0.6 - quality - 0.3 * rng.normal(size=len(images))))
        false_count = 2 * len(images)
        is_true = np.hstack([ious >= _IOU_THRESHOLDS, np.zeros((len(_IOU_THRESHOLDS), false_count), bool)])
        scores = np.concatenate([quality + 0.5 * rng.normal(size=len(images)), rng.normal(-1.5, 1, false_count)])
        all_images = np.concatenate([images, rng.integers(image_count, size=false_count)])
        all_labels = np.concatenate([labels, rng.choice(labels, false_count)])
        outcomes.append(Outcomes(all_images, all_labels, scores, is_true, ~is_true, images, labels))
    return outcomes


def measure_coverage(image_count: int, class_count: int, trial_count: int, resample_count: int) -> dict[str, float]:
    """Return the coverage of 95% intervals for AP, and for the classes that receive one."""
    rng, classes = np.random.default_rng(0), list(range(class_count))
    population = (WeightedScorer(side, classes) for side in simulate_outcomes(rng, _POPULATION_SIZE, class_count))
    a, b = (summarize_aps(scorer.compute_aps(np.ones(_POPULATION_SIZE, np.int64))) for scorer in population)
    results = defaultdict(list)
    for trial in range(trial_count):
        first, second = simulate_outcomes(rng, image_count, class_count)
        scorers = WeightedScorer(first, classes), WeightedScorer(second, classes)
        differences = resample_differences(*scorers, image_count, resample_count, trial)
        images, labels = np.unique([first.object_images, first.object_labels], axis=1)
        cases = [("AP", 0, len(np.unique(images)))]
        cases += [("classes", 3 + label, count) for label, count in enumerate(np.bincount(labels).tolist())]
        for name, column, count in cases:
            if count >= MIN_INTERVAL_IMAGES:
                low, high = compute_interval(differences[:, column], count, 0.95)
                results[name].append(low <= b[column] - a[column] <= high)
    return {name: float(np.mean(is_covered)) for name, is_covered in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--resamples", type=int, default=500)
    arguments = parser.parse_args()
    for image_count, class_count in ((30, 3), (100, 20), (500, 20)):
        coverage = measure_coverage(image_count, class_count, arguments.trials, arguments.resamples)
        figures = ", ".join(f"{name}: {fraction:.1%}" for name, fraction in coverage.items())
        print(f"{image_count} images, {class_count} classes. {figures}", flush=True)


if __name__ == "__main__":
    main()
