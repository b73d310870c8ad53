"""SegNet-Basic, as in the paper (arXiv 1511.00561)."""

from segcli.models.symmetric import SymmetricSegNet


class Basic(SymmetricSegNet):
    kernel = 7
    depths = (1,)
    decoder_relu = False
