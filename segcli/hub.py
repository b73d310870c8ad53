"""Where published weights lie, and whether they can be had. It needs no torch, so it can answer at once."""

import re
import threading
from contextlib import suppress

from segcli.config.model import ModelConfig
from segcli.errors import UserError

WEIGHTS = "model.safetensors"
# The hub's own client would retry for most of a minute.
PATIENCE_SECONDS = 3.0


def repository(encoder: str) -> str | None:
    """The encoder's place on huggingface.co, if its name says so."""
    if size := re.fullmatch(r"vit_(small|base|large)_patch14_dinov2(\.lvd142m)?", encoder):
        return f"facebook/dinov2-{size[1]}"
    return f"timm/{encoder}" if "." in encoder else None


def downloaded(repository: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repository, name) for name in (WEIGHTS, "pytorch_model.bin"))
    return next((file for file in found if isinstance(file, str)), None)


def require_reachable(repository: str) -> None:
    from huggingface_hub import constants, get_session

    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # The hub's HTTP clients share no base class.
            get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS)
            answered.set()

    # In a thread, since no timeout covers the lookup of a host's name.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    if not answered.is_set():
        cause = (
            "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"{constants.ENDPOINT} does not answer"
        )
        raise unavailable(repository, cause)


def check_early(config: ModelConfig) -> None:
    """Fails now if the model's weights would turn out to be out of reach."""
    place = repository(str(config.encoder))
    if config.pretrained and config.weights is None and place and not downloaded(place):
        require_reachable(place)


def unavailable(repository: str, cause: str) -> UserError:
    return UserError(
        f"Cannot get the pretrained weights of {repository}: {cause}.\n"
        f"Connect to the internet, or download {WEIGHTS} from huggingface.co/{repository} and "
        "pass model.weights=FILE, or train from scratch with model.pretrained=false or model=mini."
    )
