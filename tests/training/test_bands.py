import numpy as np
import tifffile
import torch
from PIL import Image

from segcli import checkpoint


def test_the_features_learn_a_signal_that_lies_in_a_fifth_band(cli, tiny_dinov2, tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "data"
    for folder in ("images", "masks"):
        (data / folder).mkdir(parents=True)
    for number in range(12):
        mask = random.integers(2, size=(3, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        image = random.integers(100, size=(48, 48, 5), dtype=np.uint8)
        image[..., 4] += 150 * mask
        tifffile.imwrite(
            data / f"images/{number}.tif", image, photometric="minisblack", planarconfig="contig"
        )
        Image.fromarray(mask).save(data / f"masks/{number}.png")
    settings = *tiny_dinov2, "model.patch=16", "train.max_steps=30", "train.val_every=30", "train.crop=48"
    finished = cli("train", "--data", data, "--out", tmp_path / "run", *settings)
    assert finished.code == 0, finished.err

    model, pixels = checkpoint.load(tmp_path / "run").model, torch.from_numpy(image).movedim(2, 0)[None]
    with torch.no_grad():
        # The detail path sees every band anyway, so only the features are given the signal.
        features = model.encoder(model.encoder_input(pixels))
        blank = torch.cat([pixels[:, :4], torch.full_like(pixels[:, :1], 125)], 1)
        found = model.outputs(blank, features).logits[0].argmax(0)
    assert (found.numpy() == mask[::2, ::2]).mean() > 0.85
