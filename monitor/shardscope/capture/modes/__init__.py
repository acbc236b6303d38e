"""The ways in which a model can run: eagerly, compiled, or in a CUDA graph.

A hook emits an event to ``context.mode``, and ``base`` lists those. A hook only has to know whether
Dynamo is tracing it, since it then leaves an operator that emits the event later.

    eager        applies each event at once
    switch       takes the hooks off, and picks a graph without them, at steps that need none
    compiled     leaves operators in the graph being traced, which emit the events as they run
    regions      finds the parts of compiled code that can hold no operator, such as torch.cond
    cuda_graphs  notices captures and replays, and makes a ``graph_tape`` the mode of each capture
    graph_tape   records the events of a capture, and applies them after each replay
"""
