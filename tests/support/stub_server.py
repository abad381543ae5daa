"""HTTP servers on loopback, which stand for other makers' servers, the hub or a proxy."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StubHandler(BaseHTTPRequestHandler):
    """It logs nothing. A reply ends when its connection closes."""

    def read_json(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def begin_reply(self, status=200):
        self.send_response(status)
        self.end_headers()

    def reply(self, text, status=200):
        self.begin_reply(status)
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stub_server(handler, **attributes):
    """A running server with a `url` and these attributes, which the handler finds in `self.server`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
