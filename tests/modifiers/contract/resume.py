"""Finishes the runs saved in one file, and writes their weights to another."""

import sys

import torch

from tests.modifiers.contract.examples import LAST_STEP, example, training

if __name__ == "__main__":
    saved, finished = sys.argv[1:]
    weights = {
        tag: training(example(tag), seed=1).load(state).until(LAST_STEP).model.state_dict()
        for tag, state in torch.load(saved, weights_only=True).items()
    }
    torch.save(weights, finished)
