"""Fails unless two runs have saved the same models, compared with how far those have moved."""

import sys

import torch
from transformers import AutoModelForCausalLM


def weights(name):
    return torch.nn.utils.parameters_to_vector(
        AutoModelForCausalLM.from_pretrained(name).parameters()
    )


with torch.no_grad():
    first = weights("distilbert/distilgpt2")
    for kind in ("best", "last"):
        expected, found = (weights(f"{folder}/{kind}") for folder in sys.argv[1:])
        error, moved = (found - expected).norm(), (expected - first).norm()
        print(f"{kind}: off by {error:.2e}, having moved by {moved:.2e}")
        assert error < 0.005 * moved
