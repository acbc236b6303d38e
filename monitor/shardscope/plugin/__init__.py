"""The TensorBoard tab.

TensorBoard does not start at all if an entry point fails to import, so this module imports
nothing but TensorBoard, and the rest is loaded under guard.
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
