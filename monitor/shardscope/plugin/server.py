"""The TensorBoard plugin, which serves the page's files and its routes."""

from __future__ import annotations

import importlib.resources
import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from shardscope.plugin.encoding import JsonObject
from shardscope.plugin.routes import Routes
from shardscope.plugin.runs import Runs
from shardscope.plugin.view import Query

_ROUTES = (
    "runs",
    "launch",
    "run",
    "alert",
    "heatmap",
    "context",
    "details",
    "locate",
    "divergence",
    "csv",
)
_TYPES = {"js": "text/javascript", "css": "text/css"}
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


class ShardscopePlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "shardscope"

    def __init__(self, context: Any) -> None:
        flags = context.flags
        logdir = getattr(flags, "logdir", "") or context.logdir or ""
        self._routes = Routes(Runs(logdir, getattr(flags, "logdir_spec", "")))
        self._lock = threading.Lock()  # Stores change as they are refreshed.

    def is_active(self) -> bool:
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="shardscope")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {f"/{name}": self._json(getattr(self._routes, name)) for name in _ROUTES}
        for file in importlib.resources.files("shardscope.plugin").joinpath("static").iterdir():
            mimetype = _TYPES.get(file.name.rpartition(".")[2])
            if mimetype:
                routes[f"/{file.name}"] = _static(file.read_bytes(), mimetype)
        return routes

    def _json(self, route: Callable[[Query], JsonObject]) -> Any:
        def respond(request: Request) -> Response:
            try:
                with self._lock:
                    content = route(request.args)
            except (OSError, ValueError) as error:
                content = {"error": str(error)}
            except Exception as error:
                logging.getLogger("shardscope").exception("shardscope: a request failed")
                content = {"error": f"{type(error).__name__}: {error}"}
            return Response(json.dumps(content), mimetype="application/json", headers=_HEADERS)

        return Request.application(respond)


def _static(content: bytes, mimetype: str) -> Any:
    return Request.application(lambda _: Response(content, mimetype=mimetype, headers=_HEADERS))
