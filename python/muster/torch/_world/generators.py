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
    numpy_state: Any = np.random.get_state()
    kind, key, *rest = numpy_state
    state = {
        "python": random.getstate(),
        "numpy": (kind, key.tobytes(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
    return state


def restore(state: State, device: torch.device) -> None:
    """`state` may have only some of them."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        kind, key, *rest = state["numpy"]
        np.random.set_state((kind, np.frombuffer(key, np.uint32), *rest))  # type: ignore[arg-type]
    if "torch" in state:
        torch.set_rng_state(_tensor(state["torch"]))
    if "device" in state and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(_tensor(state["device"]), device)


def drawn_from(before: State, device: torch.device) -> State:
    """Those of `before` that have been used since."""
    now = capture(device)
    return {name: state for name, state in before.items() if state != now[name]}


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
