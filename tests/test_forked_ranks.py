"""The pool that the other tests take their ranks from."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

THREADS = 4


def use_torch_first_on_several_threads():
    """As transformers does when it loads a checkpoint."""
    mask = torch.tensor([False, True])
    together = threading.Barrier(THREADS)

    def find(_):
        together.wait()
        return mask.nonzero().item()

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(find, range(THREADS)))


def test_a_new_rank_may_use_torch_on_several_threads_at_once(ranks):
    for _ in range(25):  # It is a race, which an unprepared rank loses one time in ten.
        outcomes = ranks(2, use_torch_first_on_several_threads)
        assert [outcome.value for outcome in outcomes] == [[1] * THREADS] * 2
