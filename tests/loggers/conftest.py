import os

# Before either is imported. Neither may reach the network.
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "true"
