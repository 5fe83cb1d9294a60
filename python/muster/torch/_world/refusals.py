"""What no adapter can keep running through failures."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from muster._errors import InvalidArgumentError
from muster.torch import _discovery


def refuse(what: str, advice: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(f"Muster cannot keep {what} running through failures{advice}")


def check_objects(model: nn.Module, others: Iterable[object]) -> None:
    _discovery.check_model(model)
    if _discovery.sync_batch_norms([model]):
        raise refuse("SyncBatchNorm", "; use BatchNorm or GroupNorm")
    if any(type(each).__name__ in ("DTensor", "FlatParameter") for each in model.parameters()):
        raise refuse("a framework's sharded model", "; use muster.torch.Replica for FSDP2")
    for each in others:
        if (name := type(each).__name__).startswith(("ZeroRedundancy", "LBFGS", "LayerWise")):
            raise refuse(name, "; choose another optimizer")
        if name.endswith("Lomo"):
            raise refuse(name, ", as it updates the weights in the backward pass")
