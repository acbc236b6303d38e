"""A real TensorBoard, on loopback."""

import contextlib
import re
import subprocess
import sys


@contextlib.contextmanager
def tensorboard(logdir, *flags):
    words = ["-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, *words, *flags], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(
                match[0] for line in server.stderr if (match := re.search(r"http://127\S+", line))
            )
        finally:
            server.terminate()
