"""Drives headless Chromium through its DevTools protocol, over a pair of pipes."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pytest

from tests.support.server import REPOSITORY, STOP_SECONDS, wait_until

PROGRAM = "chromium-headless-shell"


class Tab:
    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self._commands, self._replies = commands, replies
        self._unread = b""
        self._session: dict[str, str] = {}
        self._last_id = 0
        # Since the last `open`: the URLs asked for; and exceptions and breaches of the policy.
        self.requests: list[str] = []
        self.faults: list[str] = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Log", "Network", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method: str, **params: object) -> Any:
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(command).encode() + b"\0")
        self._commands.flush()
        while (message := self._receive()).get("id") != self._last_id:
            self._note(message["method"], message["params"])
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            data = os.read(self._replies.fileno(), 1 << 20)
            if not data:
                raise EOFError("the browser has exited")
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _note(self, event: str, details: Any) -> None:
        if event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])
        elif event == "Runtime.exceptionThrown":
            self.faults.append(json.dumps(details["exceptionDetails"]))
        elif event == "Log.entryAdded" and details["entry"]["source"] == "security":
            self.faults.append(details["entry"]["text"])

    def run(self, script: str) -> Any:
        """The value of its last expression, awaited if that is a promise."""
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        if "exceptionDetails" in reply:
            raise RuntimeError(json.dumps(reply["exceptionDetails"]))
        return reply["result"].get("value")

    def wait_for(self, condition: str) -> None:
        wait_until(lambda: self.run(f"Boolean({condition})"), condition)

    def open(self, url: str, width: int = 1280, height: int = 800, scheme: str = "light") -> None:
        size = {"width": width, "height": height, "mobile": width < height}
        self.call("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=1)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[preference])
        self.run("window.isOld = true")
        self.call("Page.navigate", url=url)
        self.requests, self.faults = [], []
        self.wait_for("!window.isOld && document.readyState == 'complete'")

    def texts(self, selector: str) -> list[str]:
        """Of the elements that match and can be seen."""
        shown = f"[...{_all(selector)}].filter((element) => element.checkVisibility())"
        return list(self.run(f"{shown}.map((element) => element.textContent)"))

    def wait_for_text(self, selector: str, part: str) -> None:
        wait_until(lambda: any(part in text for text in self.texts(selector)), f"{part!r} to show")

    def click(self, selector: str) -> None:
        x, y = self.run(
            f"""{{
            const element = {_all(selector)}[0];
            element.scrollIntoView({{ block: "nearest" }});
            const box = element.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2] }}"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def enter(self, selector: str, text: str) -> None:
        """Types over a field's text, and presses Enter."""
        self.click(selector)
        self.run(f"{_all(selector)}[0].select()")
        self.call("Input.insertText", text=text)
        key = {"key": "Enter", "windowsVirtualKeyCode": 13}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r", **key)
        self.call("Input.dispatchKeyEvent", type="keyUp", **key)

    def save_screenshot(self, path: Path) -> None:
        reply = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(reply["data"]))


def _all(selector: str) -> str:
    return f"document.querySelectorAll({json.dumps(selector)})"


@contextlib.contextmanager
def start_browser() -> Iterator[Tab]:
    """Skips the test if there is none, except in CI."""
    search = os.pathsep.join([str(REPOSITORY / ".env/chromium/bin"), os.environ["PATH"]])
    program = shutil.which(PROGRAM, path=search) or ""
    if not program:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"{PROGRAM} is not installed; ./dev test installs it")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Its sandbox needs privileges and refuses root, and it sees only this project's page.
        flags = ["--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += [f"--user-data-dir={home}", "--remote-debugging-pipe"]
        # It takes the pipes as descriptors 3 and 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *flags]
        environment = {"HOME": home, "PATH": os.defpath}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        ) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                yield Tab(process.stdin, process.stdout)
            finally:
                process.terminate()
                process.wait(STOP_SECONDS)
