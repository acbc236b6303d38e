"""What ``watch`` does before the first step. If it fails on one rank, it raises on all.

Each rank works out its *arrangement* from the frameworks or ``group=`` (``arrangement.py``). In the
*handshake* it proposes that, with its options and names, and the logging rank assigns it a place
(``handshake.py``). The *rendezvous* carries those messages through torch's key-value store, since
there are no groups yet (``rendezvous.py``). Start reading at ``build.py``, which makes every part.
"""
