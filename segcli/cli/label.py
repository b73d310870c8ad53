"""`segcli label`."""

import os
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from segcli import console
from segcli.cli.common import command
from segcli.files import expand_home

IMAGE_SETTINGS = ("data.channels", "data.bands", "data.max_pixels")  # They hold for the copies too.


def label(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The images, with or without labels.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="data.*, model.* or device.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, DIR-labels.")] = None,
    model: Annotated[
        Path | None, typer.Option("--model", metavar="MODEL", help="Start from this model's answers.")
    ] = None,
    classes: Annotated[str, typer.Option(metavar="a,b", help="Or name them on the page.")] = "",
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1.")] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Paint labels in the browser, with a prediction that follows the brush."""
    from segcli.labelling.page.assistant import Assistant
    from segcli.labelling.page.server import Actions, serve
    from segcli.labelling.page.store import Store
    from segcli.labelling.settings import settings

    config = settings("label", expand_home(folder), overrides or [])
    store = Store(config.data, out and expand_home(out))
    store.add_classes(classes.split(",") if classes or model or store.classes else ["background"])
    assistant = Assistant(store, config, model and expand_home(model))
    kept = [each for each in overrides or [] if each.partition("=")[0] in IMAGE_SETTINGS]
    train = command("train", "--data", store.out, *kept)

    def announce(address: str) -> None:
        print(address, flush=True)
        console.note(f"Labels are saved in {store.out} as you paint. Ctrl-C ends.")
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

    with suppress(KeyboardInterrupt):
        serve(Actions(assistant, train), port, announce)
    if store.complete:
        store.copy_given_labels()
        console.note(f"To train on these labels: {train}")
    os._exit(130)  # Python's own exit would abort in the middle of a network's pass.
