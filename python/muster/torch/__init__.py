"""Muster for PyTorch.

`Replica` takes the place of DistributedDataParallel and survives failures, and `Sampler` or
`Stream` feeds it. `DiLoCo` and `LocalSGD` communicate only now and then. Importing this package
also registers the `torch.distributed` backend "muster" and the init method "muster://".
"""

from muster.torch._backend import ProcessGroup
from muster.torch._load import load
from muster.torch._local_steps import DiLoCo, LocalSGD, LocalStep
from muster.torch._replica import Replica
from muster.torch._sampler import Sampler
from muster.torch._step import Step
from muster.torch._store import Store
from muster.torch._stream import Stream

__all__ = [
    "DiLoCo",
    "LocalSGD",
    "LocalStep",
    "ProcessGroup",
    "Replica",
    "Sampler",
    "Step",
    "Store",
    "Stream",
    "load",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
