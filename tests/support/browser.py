"""A headless Chromium, driven by its DevTools protocol over a pair of pipes. It can reach only 127.0.0.1."""

import base64
import json
import os
import select
import shutil
import subprocess
import tempfile
import time

CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
FLAGS = [
    "--headless",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Its sandbox does not start as root or in most containers, and it opens only the tests' own pages.
FLAGS += ["--no-sandbox"]
TIMEOUT = 60


class Browser:
    """A context manager."""

    def __enter__(self):
        self._profile = tempfile.TemporaryDirectory(prefix="nibble-browser-", ignore_cleanup_errors=True)
        self._process = subprocess.Popen(
            # Chromium reads descriptor 3 and writes 4.
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *FLAGS]
            + [f"--user-data-dir={self._profile.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._received, self._last_id, self.events = b"", 0, []
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.communicate(timeout=TIMEOUT)
        self._profile.cleanup()

    def _receive(self):
        while b"\0" not in self._received:
            assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "the browser does not answer"
            piece = os.read(self._process.stdout.fileno(), 1 << 20)
            assert piece, "the browser has ended"
            self._received += piece
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)

    def call(self, method, session=None, **params):
        self._last_id += 1
        order = {"id": self._last_id, "method": method, "params": params}
        self._process.stdin.write(
            json.dumps(order | ({"sessionId": session} if session else {})).encode() + b"\0"
        )
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._last_id:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]


class Tab:
    """A context manager. Elements are named by CSS selectors."""

    def __init__(self, browser, url, width=1440, height=900):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = browser.call("Target.attachToTarget", targetId=self._target, flatten=True)[
            "sessionId"
        ]
        for domain in "Log", "Network", "Runtime":
            self.call(f"{domain}.enable")
        self.resize(width, height)
        self.call("Page.navigate", url=url)
        self.wait("location.protocol != 'about:' && document.readyState == 'complete'")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._browser.call("Target.closeTarget", targetId=self._target)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply["result"]
        return reply["result"].get("value")

    def wait(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < deadline, (condition, self.text("body"), self.problems())
            time.sleep(0.02)

    def _shown(self, selector):
        return f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.checkVisibility())"

    def texts(self, selector):
        """What the user sees of each element that is not hidden."""
        return self.evaluate(f"{self._shown(selector)}.map(e => e.innerText ?? e.textContent)")

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def wait_for(self, selector, text=""):
        self.wait(f"{self._shown(selector)}.some(e => e.innerText.includes({json.dumps(text)}))")

    def click(self, selector):
        self.wait_for(selector)
        find = f"const e = {self._shown(selector)}[0]; e.scrollIntoView({{block: 'nearest'}})"
        box = self.evaluate(f"{{ {find}; e.getBoundingClientRect().toJSON() }}")
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def enter(self, selector, text):
        """Types into a field, and presses Enter."""
        self.click(selector)
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def resize(self, width, height):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def prefer(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _events(self, method):
        self.evaluate("0")  # reads the events that have come
        own = (event for event in self._browser.events if event.get("sessionId") == self._session)
        return [event["params"] for event in own if event["method"] == method]

    def requests(self):
        return [event["request"] for event in self._events("Network.requestWillBeSent")]

    def problems(self):
        """Exceptions, breaches of the page's policy and failed requests."""
        entries = [event["entry"] for event in self._events("Log.entryAdded")]
        thrown = [str(event["exceptionDetails"]) for event in self._events("Runtime.exceptionThrown")]
        return thrown + [entry["text"] for entry in entries if entry["level"] in ("warning", "error")]
