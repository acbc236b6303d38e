"""Extensions that take evidence for the alert rules, beyond the statistics.

Each is a ``RuleEvidence``. It leaves its finding in a field or a flag of the rows concerned, and a
rule in ``alerts/`` turns that into an alert. None waits for a device.
"""
