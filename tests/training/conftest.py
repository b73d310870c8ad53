import pytest
import timm
import torch
from safetensors.torch import save_file


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The settings for a tiny random transformer."""
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("vit") / "model.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), file)
    model = "model=dinov2", "model.encoder=test_vit", f"model.weights={file}", "model.widths=[8,8,8,8]"
    return *model, "train.batch_size=4", "train.crop=32", "train.precision=float32", "device=cpu"
