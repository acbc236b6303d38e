"""The training thread's side: what is measured, when, and which step it belongs to.

A hook emits an *event*. The current *mode* applies the event at once, or records it for the replays
of a CUDA graph. Applying it measures a tensor into the open *step*. The step's tracker announces
named *moments*, such as ``pre_optim_step``, and *extensions* do their work at those. A step that
has ended goes to ``finalize``, on another thread.

    session.py        attaches the extensions, and closes them. It lists them all
    configuration.py  changes the settings between two steps, and has the session follow
    context.py        what all extensions share, and their base class
    step/             the open step, its number, its passes, and which of them count
    activations/      the hooks on modules, and ``observe``
    weights/          values, gradients, the loss scale and clipping
    modes/            eager code, compiled code and CUDA graphs
    extensions/       attention, experts, scalars, optimizer state, kept inputs, layout evidence
    checks/           evidence for the alert rules

Nothing here waits for a device, starts a collective or raises into training.
"""
