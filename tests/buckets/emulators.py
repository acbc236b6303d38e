"""S3 and Google Cloud Storage, emulated on loopback, behind a proxy that counts their traffic."""

import contextlib
import select
import socket
import socketserver
import subprocess
import sys
import threading

# Each prints its port once it listens.
SERVERS = {
    "s3": """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
""",
    "gs": """
import os, sys
from gcp_storage_emulator.server import create_server
server = create_server("127.0.0.1", 0, in_memory=True, default_bucket="bucket")
server.start()
print(server._api._httpd.server_address[1], flush=True)
sys.stdin.read()
os._exit(0)
""",
}


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.target = ("127.0.0.1", port)
        self.counts = []
        """The bytes of each chunk that has passed, in either direction."""


class Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as server:
            other = {self.request: server, server: self.request}
            while True:
                for source in select.select(list(other), [], [])[0]:
                    data = source.recv(1 << 20)
                    if not data:
                        return
                    self.server.counts.append(len(data))
                    other[source].sendall(data)


@contextlib.contextmanager
def running(protocol):
    """Yields the proxy, and the environment that leads every client to it and nowhere else."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SERVERS[protocol]], **pipes) as server:
        proxy = Proxy(int(server.stdout.readline()))
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        # A name, and not an address, so that clients have to look it up, as they do in earnest.
        url = f"http://localhost:{proxy.server_address[1]}"
        environment = {
            "AWS_ENDPOINT_URL": url,
            "S3_ENDPOINT": url,  # TensorBoard's own.
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": url,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would ask Google, over gRPC.
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "NO_PROXY": "localhost,127.0.0.1",
        }
        try:
            yield proxy, environment
        finally:
            proxy.shutdown()
            server.kill()
