"""Questions about stored runs, shared by the command line and the TensorBoard tab."""
