"""Getting every rank's rows to the logging rank, on connections that training never uses."""
