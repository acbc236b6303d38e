"""The monitor's background threads, and the backlogs between them.

    training thread → handover → gatherer → publisher → one thread for each group of sinks

Each arrow after the hand-over is a ``worker``'s bounded backlog, so no stage waits for a later one,
and a slow stage costs steps and not training time. ``threads`` waits for them all, and ends them.
``requests`` is the thread that reads what ``shardscope configure`` asks for.
"""
