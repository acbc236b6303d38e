"""DeepSpeed. ``adapter`` reads the engine, and ``optimizer`` follows its step.

ZeRO splits each weight's gradient and optimizer state among the data-parallel ranks, and at stage 3
the weight too. ``zero`` finds this rank's *piece* of each, without communicating.
"""
