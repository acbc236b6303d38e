"""Rules that say where a run went wrong. They run on the logging rank, after each merged step.

A *rule* is a class whose ``check(context)`` returns what has newly gone wrong, as alerts. Its
constructor's arguments are its thresholds. One fault should give one alert, so causes are checked
before their consequences, and a lasting condition is reported when it starts. An *attempt* is a
stretch of steps with no resume or rollback in it, and rules begin anew with each.

Start reading at ``context.py``, which is what a rule sees, and ``rules.py``, which lists and runs
them. The rules themselves are in ``builtin/``. A row's ``number`` is its place in the run's index.
"""
