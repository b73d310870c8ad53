"""Scores a model, or its saved masks, against a split."""

from segcli.evaluation.counting import evaluate, evaluate_segmenter
from segcli.evaluation.scores import Evaluation, ImageCounts

__all__ = ["Evaluation", "ImageCounts", "evaluate", "evaluate_segmenter"]
