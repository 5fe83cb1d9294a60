"""The states of random generators, as plain values that can be compared and sent."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

State = dict[str, Any]


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def capture(device: torch.device) -> State:
    """Of the global generators that a rank has."""
    kind, key, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, key.tobytes(), *rest),  # type: ignore[union-attr]
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return state


def restore(state: State, device: torch.device) -> None:
    random.setstate(state["python"])
    kind, key, *rest = state["numpy"]
    np.random.set_state((kind, np.frombuffer(key, np.uint32), *rest))  # type: ignore[arg-type]
    torch.set_rng_state(_tensor(state["torch"]))
    if device.type != "cpu" and "device" in state:
        torch.get_device_module(device).set_rng_state(_tensor(state["device"]), device)


@contextlib.contextmanager
def replaced(state: State | None, device: torch.device) -> Iterator[None]:
    """Puts the generators back afterwards. None leaves them as they are until then."""
    before = capture(device)
    if state is not None:
        restore(state, device)
    try:
        yield
    finally:
        restore(before, device)


def state_of(generator: object) -> Any:
    """Of one that a sampler holds. None for any other object."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, np.random.RandomState) else None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
