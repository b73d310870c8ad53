"""Starts `segcli label`, and uses its page in Chromium as a person would."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ("gpu", "quic", "background-networking", "component-update", "sync")
# When the page last drew each of the server's pictures, when the pointer was last lifted, and when
# each kind of request was last made and answered.
CLOCK = """window.times = {};
for (const name of ["picture", "labels", "prediction", "pointerup", "keydown"])
  addEventListener(name, () => (times[name] = performance.now()), true);
new PerformanceObserver((list) => {
  for (const { name, startTime, responseEnd } of list.getEntries()) {
    times[`${name.split("/").pop()}Request`] = startTime;
    times[`${name.split("/").pop()}Answer`] = responseEnd;
  }
}).observe({ type: "resource" });"""
Point = tuple[float, float]


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[f"--disable-{x}" for x in OFFLINE])


@contextmanager
def server(*arguments: object, **options: Any) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The process and its address. It is killed in the end, which must lose nothing."""
    command = [sys.executable, "-m", "segcli", "label", "--no-browser", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stdout is not None
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


class Painter:
    """Points are fractions of the image's width and height. The image must be fitted to the window."""

    def __init__(self, page: Page, address: str, aspect: float = 1) -> None:
        self.page, self.aspect = page, aspect
        page.add_init_script(CLOCK)
        page.goto(address)
        self.wait("times.picture")

    def wait(self, condition: str) -> None:
        self.page.wait_for_function(f"() => {condition}", polling=20, timeout=120_000)

    def seconds(self, since: str, until: str, after: str = "") -> float:
        """The picture `until` counts only if it was asked for once `after` had happened too."""
        events = [since, after or since, f"{until}Request", f"{until}Answer", until]
        self.wait(" && ".join(f"times.{first} <= times.{second}" for first, second in pairwise(events)))
        return self.page.evaluate(f"() => (times.{until} - times.{since}) / 1000")

    def place(self, point: Point) -> Point:
        box = self.page.locator("#canvas").bounding_box()
        assert box is not None
        height = min((box["width"] - 24) / self.aspect, box["height"] - 24)
        return (
            box["x"] + box["width"] / 2 + (point[0] - 0.5) * height * self.aspect,
            box["y"] + box["height"] / 2 + (point[1] - 0.5) * height,
        )

    def drag(self, key: str, points: Sequence[Point]) -> None:
        """After pressing the key of a class or a tool."""
        first, *others = map(self.place, points)
        self.page.keyboard.press(key)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for point in others:
            self.page.mouse.move(*point)
        self.page.mouse.up()

    def saved(self) -> None:
        self.wait(
            "document.getElementById('saved').textContent === 'Saved' && times.labels > times.pointerup"
        )

    def predicted(self) -> None:
        self.wait("!document.getElementById('accept').disabled")
