"""Muster for JAX.

`Replica` is the step loop for pytrees, in which each process is a JAX runtime of its own, and the
job survives the death of any. `initialize` instead makes all processes one runtime, as
`jax.distributed.initialize` does. Importing it gives each of a node's workers its own GPUs.
"""

from muster._jax_devices import take_own_gpus as _take_own_gpus
from muster._jax_distributed import initialize, shutdown
from muster._jax_layout import load
from muster._jax_random import Sampler
from muster._jax_replica import Replica, Step

__all__ = ["Replica", "Sampler", "Step", "initialize", "load", "shutdown"]

for _name in __all__:
    globals()[_name].__module__ = __name__

_take_own_gpus()
