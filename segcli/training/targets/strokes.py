from segcli.features.spreading import Spreader, samples_of

__all__ = ["Spreader", "samples_of"]
