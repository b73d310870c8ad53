"""Where published weights lie, and whether they can be had. It needs no torch, so it can answer at once."""

import queue
import re
import threading

from segcli import console
from segcli.config.model import ModelConfig
from segcli.errors import UserError, first_line

WEIGHTS = "model.safetensors"
# Without a network the answer comes at once. Only a firewall that drops requests makes us wait this long.
TIMEOUT_SECONDS = 20.0
# The revisions that the recipes were measured with. Other encoders take the latest.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
}
# By a word of the HTTP client's message, since its exception classes differ between the hub's releases.
_CAUSES = {
    "certificate": "the server's certificate is not trusted. Behind a proxy, set SSL_CERT_FILE to its own",
    "socks": "the SOCKS proxy cannot be used. Check ALL_PROXY and HTTPS_PROXY, and `pip install socksio`",
}


def repository(encoder: str) -> str | None:
    """The encoder's place on huggingface.co, if its name says so."""
    if size := re.fullmatch(r"vit_(small|base|large)_patch14_dinov2(\.lvd142m)?", encoder):
        return f"facebook/dinov2-{size[1]}"
    return f"timm/{encoder}" if "." in encoder else None


def at_hand(config: ModelConfig) -> bool:
    """Whether the model needs no download."""
    place = repository(str(config.encoder))
    return not (config.pretrained and config.weights is None and place and not _downloaded(place))


def available(config: ModelConfig) -> bool:
    """Whether its weights are at hand, or the hub offers them now."""
    try:
        check_early(config)
    except UserError:
        return False
    return True


def check_early(config: ModelConfig) -> None:
    """Fails now if the model's weights would turn out to be out of reach."""
    if not at_hand(config) and (place := repository(str(config.encoder))):
        _download_size(place)


def fetch(repository: str) -> str:
    """The file of weights, which is downloaded the first time."""
    from huggingface_hub import hf_hub_download

    if file := _downloaded(repository):
        return file
    console.note(f"Downloading the weights of {repository}, once: {_download_size(repository) / 1e6:.0f} MB.")
    try:
        return hf_hub_download(repository, WEIGHTS, revision=REVISIONS.get(repository))
    except Exception as error:  # The hub and its HTTP client share no base class.
        raise _unavailable(repository, error) from error


def _downloaded(repository: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    found = (
        try_to_load_from_cache(repository, name, revision=revision)
        for revision in (REVISIONS.get(repository), "main")
        for name in (WEIGHTS, "pytorch_model.bin")
    )
    return next((file for file in found if isinstance(file, str)), None)


def _download_size(repository: str) -> int:
    """One request, where the hub's own download would retry for most of a minute."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        raise _unavailable(repository, OSError("HF_HUB_OFFLINE is set"))
    url = hf_hub_url(repository, WEIGHTS, revision=REVISIONS.get(repository))
    answers: queue.Queue[int | Exception] = queue.Queue()

    def ask() -> None:
        try:
            answers.put(get_hf_file_metadata(url, timeout=2 * TIMEOUT_SECONDS).size or 0)
        except Exception as error:
            answers.put(error)

    # In a thread, since no timeout covers the lookup of a host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        answer = OSError(f"{constants.ENDPOINT} does not answer in {TIMEOUT_SECONDS:g} seconds")
    if isinstance(answer, Exception):
        raise _unavailable(repository, answer)
    return answer


def _unavailable(repository: str, error: Exception) -> UserError:
    said = first_line(error).rstrip(".")
    cause = next((f"{cause} ({said})" for word, cause in _CAUSES.items() if word in said.lower()), said)
    return UserError(
        f"Cannot get the pretrained weights of {repository}: {cause}.\n"
        f"Connect to the internet, or download {WEIGHTS} from huggingface.co/{repository} and "
        "pass model.weights=FILE, or train from scratch with model.pretrained=false or model=mini."
    )
