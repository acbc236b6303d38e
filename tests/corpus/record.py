"""Train one run of the corpus: ``python -m corpus.record FOLDER RECIPE SCENARIO``."""

import importlib
import sys

import shardscope
from corpus.catalogue import RECIPES
from corpus.recording import Finished, Recording


def record(folder, name, scenario):
    recipe = RECIPES[name]
    module, function = recipe.function.split(".")
    train = getattr(importlib.import_module(f"corpus.recipes.{module}"), function)
    run = Recording(folder, name, scenario, recipe)
    try:
        train(run)
    except Finished:
        pass
    except RuntimeError:  # Some trainers stop at a NaN.
        if scenario == "healthy" or not shardscope.load(run.logdir).alerts:
            raise


if __name__ == "__main__":
    record(*sys.argv[1:])
