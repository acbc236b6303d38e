"""A webhook on loopback, which keeps what it is sent."""

import contextlib
import http.server
import json
import threading

SECRET = "T0KEN-s3cr3t"


class Webhook(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}"
        self.statuses = []
        """The answers to the next requests. After them, it is 200."""
        self.requests = []
        self.posts = []
        self.may_answer = threading.Event()
        self.may_answer.set()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        content = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers))
        server.may_answer.wait()
        status = server.statuses.pop(0) if server.statuses else 200
        if status == 200:
            server.posts.append(content)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Location", self.path)
            self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_answer.set()
            server.shutdown()
