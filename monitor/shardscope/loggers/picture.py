"""Draw the tab's first picture as an image: every layer's size against the steps."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw

from shardscope.core import kinds
from shardscope.core.messages import printable
from shardscope.core.table import Floats, Mask
from shardscope.plugin.view import View
from shardscope.storage.reader import Store

# Sizes in pixels.
_WIDTH, _LABELS, _MARGIN = 800, 240, 24
_LINE, _MAX_HEIGHT = 14, 1600
_COLUMNS = 400
_LABEL_LENGTH = 40
_RAMP = np.array([(40, 20, 90), (40, 120, 145), (90, 200, 100), (250, 230, 40)])
_NONFINITE, _EMPTY = (255, 0, 160), (235, 235, 235)


def draw(store: Store) -> Image.Image | None:
    """The rms of the activations, or else of the run's first kind. None if it has no tensors."""
    stored_kinds = [row.kind for row in store.rows if row.kind != kinds.SCALAR]
    if not (stored_kinds and len(store.steps)):
        return None
    kind = kinds.ACTIVATION if kinds.ACTIVATION in stored_kinds else stored_kinds[0]
    view = View([store], {"kind": kind, "stat": "rms"})
    cells = view.picture(_COLUMNS)
    colours, scale = _colours(cells.values, cells.steps >= 0)

    height = min(_LINE * len(view.lines), _MAX_HEIGHT)
    image = Image.new("RGB", (_LABELS + _WIDTH + _MARGIN, height + 2 * _MARGIN), "white")
    heatmap = Image.fromarray(colours).resize((_WIDTH, height), Image.Resampling.NEAREST)
    image.paste(heatmap, (_LABELS, _MARGIN))

    pen = ImageDraw.Draw(image)
    pen.text((_LABELS, 6), f"{kind} rms{scale}; pink is NaN or infinite", "black")
    pitch = height / len(view.lines)
    for number in range(0, len(view.lines), int(np.ceil(_LINE / pitch))):
        name = printable(view.lines[number].name)[-_LABEL_LENGTH:]
        pen.text((_LABELS - 6, _MARGIN + number * pitch), name, "black", anchor="ra")
    below = height + _MARGIN + 4
    pen.text((_LABELS, below), f"step {store.steps[0]}", "black")
    pen.text((_LABELS + _WIDTH, below), f"step {store.steps[-1]}", "black", anchor="ra")
    return image


def _colours(values: Floats, present: Mask) -> tuple[np.ndarray, str]:
    """Colour ``[line, column]`` on a logarithmic scale, and describe that scale."""
    is_positive = present & np.isfinite(values) & (values > 0)
    levels, scale = np.zeros(values.shape), ""
    if is_positive.any():
        low, high = values[is_positive].min(), values[is_positive].max()
        levels[is_positive] = np.log(values[is_positive] / low) / (np.log(high / low) or 1.0)
        scale = f", from {low:.3g} (dark) to {high:.3g} (yellow)"
    stops = np.linspace(0, 1, len(_RAMP))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _RAMP.T], axis=-1)
    colours[present & ~np.isfinite(values)] = _NONFINITE
    colours[~present] = _EMPTY
    return colours.astype(np.uint8), scale
