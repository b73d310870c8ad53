"""From an image of any size to its mask."""

from segcli.prediction.network import Network, evaluating
from segcli.prediction.predictor import Predictor, open_model
from segcli.prediction.segmenter import Options, Segmenter

__all__ = ["Network", "Options", "Predictor", "Segmenter", "evaluating", "open_model"]
