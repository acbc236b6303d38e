"""The rules do on the corpus what docs/alerts.md says."""

import pytest

from corpus.catalogue import RECIPES
from corpus.score import score

ALARMS = {"megatron-llama": [61], "convnext": [49]}
"""The steps of the healthy runs that have an alert which is not handled."""
JUNK_IS_MISSED = ("diffusion", "trl-rloo", "torchtitan-moe")
DIVERGES_BEFORE_THE_NAN = ("dit",)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_scores_as_published(name):
    result = score(name)
    assert [alert.step for alert in result.false_alarms] == ALARMS.get(name, [])
    assert (result.junk is None) == (name in JUNK_IS_MISSED)
    assert (result.nan is None) == (name in DIVERGES_BEFORE_THE_NAN)
    assert result.rate is not None and result.rate_from_start is not None
    assert result.repeats <= 4
