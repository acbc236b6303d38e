"""Turn all ranks' ``LocalStep`` into one ``GatheredStep``, over the monitor's own connections.

Each rank has a *gatherer* thread, and two *channels* (trees of small gloo groups): one along the
data axes and one along the model axes. For every step, the gatherers confirm that they are at the
same one (``pairing.py``), agree on any new rows (``rows.py``), merge the replicas' tables and bring
them to the logging rank (``algorithms.py``). No collective runs on the training thread.

Start reading at ``gatherer.py``. ``network.py`` and ``channel.py`` are the transport.
"""
