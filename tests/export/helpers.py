import torch
from torch import nn

from segcli import checkpoint
from segcli.config import compose
from segcli.data import DataSpec


def save_checkpoint(folder, *overrides, channels=3, pixel_max=255.0, scale=1.0):
    """An untrained run whose data is gone, with batch norms that are far from the identity."""
    torch.manual_seed(0)
    config = compose([*overrides, "model.pretrained=false"], data_dir=folder / "private-data")
    spec = DataSpec(
        classes=("sky", "café [b]", "no", "010", "road"),
        colors=tuple((index, 2 * index, 255 - index) for index in range(5)),
        channels=channels,
        mean=tuple(pixel_max * (0.4 + 0.02 * index) for index in range(channels)),
        std=tuple(pixel_max * (0.3 - 0.02 * index) for index in range(channels)),
        pixel_max=pixel_max,
        eight_bit=pixel_max == 255,
        scale=scale,
        guesses=("private-data/a.png has an alpha channel",),
    )
    model = checkpoint.build_model(config, spec, pretrained=False)
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.weight.uniform_(0.7, 1.3)
                norm.running_var.uniform_(0.7, 1.3)
                norm.bias.uniform_(0, 0.3)
                norm.running_mean.uniform_(-0.2, 0.2)
    checkpoint.save(checkpoint.Checkpoint(config, spec, model.state_dict()), folder / checkpoint.BEST)
    return checkpoint.load(folder)


def noise(spec, batch, height, width):
    generator = torch.Generator().manual_seed(height * width)
    shape = (batch, spec.channels, height, width)
    return torch.randint(int(spec.pixel_max) + 1, shape, generator=generator).float()
