"""The example's alerts lead to its junk documents, and to nothing else."""

import re

import junk_documents
import shardscope
from shardscope.cli import main


def test_the_report_leads_to_each_junk_document(tmp_path, capsys):
    junk_documents.train(tmp_path)
    run = shardscope.load(tmp_path)
    main(["report", str(tmp_path)])
    samples = re.findall(r"^ +input_ids\[(\d+), ", capsys.readouterr().out, re.MULTILINE)
    # Rounding differs between processors, and one of the spikes may stay below the threshold.
    assert len(run.alerts) >= 2
    for alert, sample in zip(run.alerts, map(int, samples), strict=True):
        [(place, junk)] = [item for item in junk_documents.JUNK.items() if item[0][0] == alert.step]
        assert sample == place[2] and f"in microbatch {place[1]}" in alert.message
        assert run.inputs(alert)["input_ids"][sample].tolist() == list(
            junk[: junk_documents.LENGTH]
        )
