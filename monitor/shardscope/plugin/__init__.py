"""The TensorBoard tab: a heatmap of a run's rows against its steps.

The page is in ``static/``. Its requests reach ``routes.py``, which is the place to start. A *view*
(``view.py``) is what a request asks to see. A *line* (``lines.py``) is one horizontal strip of the
*picture* (``pictures.py``), and shows one or more *parts*: a row, merged weights or an expert. A
*cell* is a line in one column of steps.

TensorBoard does not start at all if an entry point fails to import, so this module imports nothing
but TensorBoard, and the rest is loaded under guard.
"""

from __future__ import annotations

import logging
from typing import Any

from tensorboard.plugins import base_plugin


class Loader(base_plugin.TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        try:
            from shardscope.plugin.server import ShardscopePlugin

            return ShardscopePlugin(context)
        except Exception:
            logging.getLogger("shardscope").exception("shardscope: its tab could not be loaded")
            return None
