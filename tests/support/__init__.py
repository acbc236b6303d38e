"""What the tests share: real ranks, small models and loops, and the one-process reference."""
