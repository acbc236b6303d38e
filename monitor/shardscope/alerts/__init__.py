"""Rules that say where a run went wrong. They run on the logging rank."""
