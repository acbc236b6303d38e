import pytest

import shardscope


@pytest.fixture
def run_job(request, tmp_path):
    """Runs a job on real ranks. Returns its alerts, and the first rank's outcome."""

    def run(job):
        pool = request.getfixturevalue("megatron_ranks" if job.stack == "megatron" else "ranks")
        outcomes = pool(job.size, job.main, tmp_path, limit=900)
        return shardscope.load(tmp_path, steps=range(10**6), stats=[]).alerts, outcomes[0]

    return run
