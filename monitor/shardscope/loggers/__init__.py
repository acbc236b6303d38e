"""The program that sends a run to W&B or MLflow: ``python -m shardscope.loggers``.

The logging rank starts one for each logger of ``log_to=`` (see ``sinks/loggers.py``). A logger's
client is kept out of the training process, because it would hold the GIL, and share its global
state with the trainer's run: in W&B, a later ``wandb.init()`` would be handed our run.

``relay.py`` is the main loop, ``wandb.py`` and ``mlflow.py`` call the clients, and ``picture.py``
draws the whole model. Nothing here imports torch.
"""
