"""Settings that live in the state, such as a learning rate, when the script has changed them.

The state records what the script started each small leaf with. A resumed script that starts one
with another value has been changed, whatever training has done to the leaf since.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from muster._events import logger
from muster._jax_leaves import is_key, to_host

_LARGEST = 1024  # Elements. A larger leaf is taken for weights.
_UNKNOWN = "?"  # A checkpoint may have no record.


def _is_hyperparameter(name: str) -> bool:
    return "hyperparams" in name.split("/")  # Where optax.inject_hyperparams keeps them.


def _text(value: Any) -> str:
    array = np.asarray(value)
    if array.ndim:
        return f"[{hashlib.blake2b(array.tobytes(), digest_size=4).hexdigest()}]"
    return str(array[()])


def _stored_as(saved: Any, value: Any) -> Any:
    if isinstance(saved, np.ndarray):
        # The script may have a Python number, of which jit has made an array.
        return value if value.dtype == saved.dtype else np.asarray(jnp.asarray(value))
    return value[()] if isinstance(saved, np.generic) else value.item()


class Settings:
    """`weights` has the ids of leaves that are known to be no settings."""

    def __init__(self, leaves: Mapping[str, Any], weights: set[int]) -> None:
        # Copies, because the program may donate its arrays.
        self._script = {
            name: np.array(to_host(leaf))
            for name, leaf in leaves.items()
            if _is_hyperparameter(name)
            or not (np.size(leaf) > _LARGEST or id(leaf) in weights or "params" in name.split("/"))
        }
        self._seeds = {name for name in self._script if is_key(leaves[name]) or "seed" in name}
        # A missing name stands for zeros, which an optimizer's many moments start as.
        self.record = {name: _text(value) for name, value in self._script.items() if value.any()}
        self._source: str | None = None

    def resume(self, values: dict[str, Any], record: dict[str, str] | None, source: str) -> None:
        """Brings the script's changes into a checkpoint's `values`, or says that they stay out."""
        # Replicas go back to a checkpoint if they differ. Then a constant that each worker's script
        # sets otherwise, such as a time, may be the cause.
        is_retry, self._source = source == self._source, source
        self.record = dict.fromkeys(self._script, _UNKNOWN) if record is None else record
        for name, value in self._script.items():
            old, new = self._recorded(name), _text(value)
            if old == new:
                continue
            saved = _text(values[name])
            if old == _UNKNOWN:
                takes_effect, is_setting = False, not value.ndim and bool(value.any())
            else:
                is_single = not (value.ndim or name in self._seeds or is_retry)
                takes_effect = _is_hyperparameter(name) or (is_single and saved == old)
                # An array that training has changed is weights, whose start no longer matters.
                is_setting = saved == old or not value.ndim
            if _is_hyperparameter(name) or takes_effect:
                self.record[name] = new
            if takes_effect:
                values[name] = _stored_as(values[name], value)
                logger.warning(
                    "the script has changed %r from %s to %s, which replaces the %s in %s",
                    *(name, old, new, saved, source),
                )
            elif is_setting and saved != new:
                logger.warning(
                    "the script starts %r as %s, but the %s in %s stays; to change it, assign it "
                    "to the state after a commit",
                    *(name, new, saved, source),
                )

    def heal(self, record: dict[str, str]) -> None:
        self.record = record
        for name, value in self._script.items():
            if _is_hyperparameter(name) and self._recorded(name) != _text(value):
                logger.warning(
                    "this worker's script starts %r as %s, but the running job's value stays; to "
                    "change it, stop the job and resume it",
                    *(name, _text(value)),
                )

    def _recorded(self, name: str) -> str:
        return self.record.get(name) or _text(np.zeros_like(self._script[name]))
