"""The gradients of sparse embeddings, of which only the rows in use travel."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from muster._shared_work import exchange
from muster._step import Step
from muster.torch._buckets import gradient_type, sum_type


def sparse_parameters(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Those that only sparse embeddings have, and that therefore need no room in a bucket."""
    sparse: set[nn.Parameter] = set()
    dense: set[nn.Parameter] = set()
    for root in modules:
        for module in root.modules():
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            (sparse if is_sparse else dense).update(module.parameters(recurse=False))
    return sparse - dense


class SparseGradients:
    """All members add all terms, in the order of the micro-batches, so any shares give one sum."""

    def __init__(self, names: Mapping[nn.Parameter, str]) -> None:
        self._names = names
        self._parameters = {name: each for each, name in names.items()}
        self.terms: list[tuple[str, Tensor, int]] = []
        self.micro_batch = 0  # The index of the one that is running, in a loop over them.

    def add(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        wide = gradient.detach().to(sum_type(gradient.dtype))
        term = wide.coalesce() if wide.is_sparse else wide
        self.terms.append((self._names[parameter], term, self.micro_batch))

    def passes(self) -> int:
        """The most gradients that one parameter has had."""
        return max(Counter(name for name, *_ in self.terms).values()) if self.terms else 0

    def hand_out(self, step: Step, weight: float) -> None:
        """After the buckets have handed out theirs. A dense term makes the gradient dense."""
        by_name: dict[str, list[Tensor]] = {}
        members = exchange(step, "the mean of sparse gradients", self.terms) or ()
        for name, term, _ in sorted(itertools.chain(*members), key=lambda each: each[2]):
            by_name.setdefault(name, []).append(term.to(self._parameters[name].device))
        for name, terms in by_name.items():
            parameter = self._parameters[name]
            total = sum(each for each in terms if not each.is_sparse)
            if sparse := [each for each in terms if each.is_sparse]:
                indices = torch.cat([each._indices() for each in sparse], dim=1)
                values = torch.cat([each._values() for each in sparse])
                rows = torch.sparse_coo_tensor(
                    indices, values, parameter.shape, check_invariants=False
                )
                total = total + rows.coalesce() if isinstance(total, Tensor) else rows.coalesce()
            assert isinstance(total, Tensor)
            mean = (total / weight).to(gradient_type(parameter))
            parameter.grad = mean if parameter.grad is None else parameter.grad + mean
