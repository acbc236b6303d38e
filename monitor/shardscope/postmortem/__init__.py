"""The step that a job stops in, after an exception, an exit or SIGTERM.

That step is never gathered, since a rank may be dead or blocked in a collective. So each rank
searches its own measurements for the first NaN (``last_steps``), and writes a short *note*. The
``recorder`` collects the notes on a ``board`` in the job's store, or failing that in a
``notes_file`` for each rank, and the ``verdict`` says where the NaN began. ``sigterm`` buys the
time for that. Readers of a run use ``verdict`` too, so it needs no torch.
"""
