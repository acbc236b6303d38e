"""Bring the other ranks' warnings to the logging rank, which stores them with the run."""

from __future__ import annotations

import json
from collections.abc import Sequence

from shardscope.core.messages import MAX_KEPT, Messages
from shardscope.exchange.network import Network


class WarningRelay:
    def __init__(self, network: Network, messages: Messages) -> None:
        self._network = network
        self._messages = messages
        self._sent = 0

    def has_news(self) -> bool:
        view = self._network.view
        return view.rank != view.grid.logging_rank and len(self._messages.kept) > self._sent

    def send(self) -> None:
        """All ranks call this together. Of those with the same warning, the lowest is named."""
        network, own = self._network, {}
        if self.has_news():
            texts = self._messages.kept[self._sent :]
            self._sent += len(texts)
            own = dict.fromkeys(texts, network.view.rank)
        of_group = network.data.merge_bytes(json.dumps(own).encode(), _merge)
        if not network.leads_data_group:
            return
        of_run = network.model.merge_bytes(of_group, _merge)
        if network.view.rank == network.view.grid.logging_rank:
            for text, rank in json.loads(of_run).items():
                self._messages.keep_from_rank(rank, text)


def _merge(messages: Sequence[bytes]) -> bytes:
    first_rank: dict[str, int] = {}
    for message in messages:
        for text, rank in json.loads(message).items():
            if text in first_rank or len(first_rank) < MAX_KEPT:
                first_rank[text] = min(rank, first_rank.get(text, rank))
    return json.dumps(first_rank).encode()
