"""Serves the page on loopback. Every address but the first starts with the token."""

import inspect
import json
import secrets
import socket
import threading
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import uvicorn
from pydantic import Field, ValidationError, validate_call
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from segcli.data import default_color, is_background
from segcli.errors import JobError, UserError
from segcli.labelling.page import edits, pictures
from segcli.labelling.page.assistant import Assistant
from segcli.labelling.page.pictures import Display, View

STATIC, HOST = Path(__file__).with_name("static"), "127.0.0.1"
HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
]
Name = Annotated[str, Field(pattern=r"\S")]
Points = Annotated[list[tuple[float, float]], Field(min_length=1)]
Prompts = Annotated[list[tuple[float, float, Literal[0, 1, 2, 3]]], Field(min_length=1)]


class Actions:
    """What the page can ask for. Each answers with a picture, or with a value for JSON."""

    def __init__(self, assistant: Assistant, command: str) -> None:
        self.assistant, self.store, self.source = assistant, assistant.store, assistant.source
        self.command = command
        self._applied: set[str] = set()
        self._lock = threading.Lock()

    def images(self) -> dict[str, Any]:
        return {
            "names": self.source.names,
            "folder": self.source.root.name,
            "out": str(self.store.out.resolve()),
            "bands": self.assistant.display.bands,
        }

    def state(self, image: str) -> dict[str, Any]:
        statuses = {name: "done" if done else "painted" for name, done in list(self.store.complete.items())}
        return {
            "classes": [(name, bytes(default_color(i)).hex()) for i, name in enumerate(self.store.classes)],
            "statuses": statuses | dict.fromkeys(list(self.source.unreadable), "unreadable"),
            "revision": f"{self.assistant.revision} {self.store.versions[image]}",
            "activity": min(self.assistant.activities.values(), default=""),
            "problem": self.assistant.problem,
            "outlineProblem": self.assistant.outline_problem,
        }

    def open(self, image: str) -> tuple[int, ...]:
        self.store.open(image)
        return self.source.photo(image).pixels.shape

    def picture(self, image: str, view: View, display: Display) -> bytes:
        return pictures.encoded(self.source.photo(image).draw(view, display))

    def thumbnail(self, image: str) -> bytes:
        photo = self.source.read(image)
        return pictures.encoded(photo.draw(photo.fitted(128 * 128), Display()))

    def labels(self, image: str, view: View) -> bytes:
        labels = self.store.labels(image)
        return pictures.overlay(labels.classes, labels.objects, view, labels.classes.shape, halo=True)

    def prediction(self, image: str, view: View) -> bytes | None:
        proposal = self.assistant.predict(image)
        return proposal and pictures.overlay(*proposal, view, self.source.photo(image).size, halo=False)

    def stroke(
        self, key: str, image: str, edit: str, name: Name | None, points: Points, radius: float
    ) -> None:
        value = self.store.value_of(name) if name else 0
        change = partial(edits.stroke, points=points, radius=radius, value=value)
        self._once(key, partial(self.store.edit, image, edit, change))

    def step(self, key: str, image: str, direction: Literal["undo", "redo"]) -> None:
        self._once(key, partial(self.store.step, image, direction))

    def _once(self, key: str, action: Callable[[], None]) -> None:
        """Every tab sends the edits that wait in the browser, and an undo sent twice would lose a stroke."""
        with self._lock:
            if key not in self._applied:
                action()
                self._applied.add(key)

    def encode(self, image: str, view: View, display: Display) -> None:
        self.assistant.encode(image, view, display)

    def outline(
        self, image: str, edit: str, name: Name, view: View, display: Display, points: Prompts
    ) -> None:
        value = self.store.value_of(name)
        covered = self.assistant.outline(image, view, display, points, value)
        change = partial(edits.add_object, region=view.region, covered=covered, value=value)
        self.store.edit(image, edit, change, again=True)

    def accept(self, image: str, edit: str) -> None:
        if (proposal := self.assistant.predict(image)) is None:
            raise UserError("There is no prediction to accept yet. Paint a little of at least two classes.")
        background = next((i for i, name in enumerate(self.store.classes, 1) if is_background(name)), None)
        self.store.edit(image, edit, partial(edits.accept, proposal=proposal, background=background))

    def name_class(self, name: Name, old: Name | None) -> int:
        if old:
            self.store.rename_class(old, name)
        return self.store.value_of(name) - 1

    def bands(self, bands: tuple[int, int, int]) -> None:
        self.assistant.use_bands(bands)

    def next(self, image: str) -> str | None:
        return self.assistant.next_image(image)

    def finish(self) -> str:
        if not self.store.complete:
            raise UserError("There is nothing to train on yet. Paint a little of at least two classes.")
        with self.assistant.doing("Copying the given labels"):
            self.store.copy_given_labels()
        return self.command


def application(actions: Actions, token: str) -> Starlette:
    async def page(request: Request) -> Response:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            return PlainTextResponse("Open the whole address that segcli label printed.", 403)
        return HTMLResponse((STATIC / "index.html").read_text("utf-8").replace("TOKEN", token))

    async def call(action: Callable[..., Any], request: Request) -> Response:
        try:
            result = await run_in_threadpool(action, **await request.json())
        except (UserError, JobError, OSError, ValidationError, json.JSONDecodeError) as error:
            # The page keeps an edit that could not be written, and tries it again.
            may_pass = isinstance(error, OSError) or isinstance(error.__cause__, OSError)
            return Response(json.dumps(str(error)), 507 if may_pass else 400)
        if isinstance(result, bytes):
            return Response(result, media_type="image/*")
        return Response(json.dumps(result))

    routes = [
        Route(f"/{name}", partial(call, validate_call(action)), methods=["POST"])
        for name, action in inspect.getmembers(actions, inspect.ismethod)
        if not name.startswith("_")
    ]
    return Starlette(
        routes=[
            Route("/", page),
            Mount(f"/{token}", routes=[*routes, Mount("/", StaticFiles(directory=STATIC))]),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])],
    )


def serve(actions: Actions, port: int | None, announce: Callable[[str], object]) -> None:
    """Until Ctrl-C. A folder keeps its port if it can, since the browser files unsaved edits under that."""
    own_port = 20_000 + zlib.crc32(bytes(actions.store.out.resolve())) % 10_000
    try:
        listener = socket.create_server((HOST, own_port if port is None else port))
    except OSError as error:
        if port is None:
            return serve(actions, 0, announce)
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        application(actions, token),
        log_level="error",
        headers=HEADERS,
        timeout_graceful_shutdown=2,
        ws="none",
    )
    announce(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}")
    uvicorn.Server(config).run([listener])
