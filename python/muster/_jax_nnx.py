"""The objects of `flax.nnx`, which change in place. A program without Flax never imports it."""

import gc
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from muster._errors import FailureError
from muster._jax_leaves import name_of

_PLAIN = bool | int | float | str | None


def library() -> Any:
    """`flax.nnx`, or None if the program does not use it."""
    return sys.modules.get("flax.nnx")


def is_variable(node: object) -> bool:
    return isinstance(node, getattr(library(), "Variable", ()))


def is_module(node: object) -> bool:
    """An optimizer, a metric and a random stream count too."""
    return isinstance(node, getattr(library(), "Pytree", ()))


def is_object(node: object) -> bool:
    return is_module(node) or is_variable(node)


def overwrite(live: Any, new: Any) -> Any:
    """Returns what is equal to `new`, in the objects of `live`, which keep what they share."""
    if is_variable(live) and is_variable(new):
        live.set_raw_value(new.get_raw_value())
        return live
    if is_module(live) and type(new) is type(live):
        own, attributes = vars(live), vars(new)
        for name in set(own) - set(attributes):
            del own[name]
        for name, value in attributes.items():
            if own.get(name) is not value and name != "_pytree__state":
                own[name] = overwrite(own.get(name), value)
        return live
    (olds, structure), (news, other) = (jax.tree.flatten(each, is_object) for each in (live, new))
    if structure != other or jax.tree_util.treedef_is_leaf(structure):
        return new
    return jax.tree.unflatten(structure, map(overwrite, olds, news))


def _modules(tree: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if is_module(tree):
        yield prefix, tree
    for path, node in jax.tree.leaves_with_path(tree, lambda at: at is not tree and is_module(at)):
        if is_module(node):
            yield from _modules(node, f"{prefix}{name_of(path)}/")


def attributes_of(tree: object) -> dict[str, Any]:
    """The modules' plain values, such as those that `train()` and `eval()` set."""
    return {
        prefix + name: value
        for prefix, module in _modules(tree)
        for name, value in vars(module).items()
        if isinstance(value, _PLAIN)
    }


def set_attributes(tree: object, attributes: Mapping[str, Any]) -> None:
    for prefix, module in _modules(tree) if attributes else ():
        for name in vars(module):
            if prefix + name in attributes:
                vars(module)[name] = attributes[prefix + name]


def weights_of(tree: object) -> set[int]:
    """The ids of the parameters' leaves."""
    nnx = library()
    nodes = jax.tree.leaves(tree, is_variable) if nnx else []
    parameters = [node for node in nodes if isinstance(node, nnx.Param)]
    return set(map(id, jax.tree.leaves(parameters)))


def _instances(*kinds: type) -> list[Any]:
    # Other threads may have replicas of their own.
    if threading.current_thread() is not threading.main_thread():
        return []
    # Not isinstance, which would run the code of proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def outside_variables(tree: object) -> list[Any]:
    """The process's variables that a forward pass changes, and that are not in the state."""
    if not (nnx := library()):
        return []
    own = set(map(id, jax.tree.leaves(tree, is_variable)))
    found = _instances(nnx.RngCount, nnx.BatchStat, nnx.metrics.MetricState)
    return [each for each in found if id(each) not in own]


class Optimizers:
    """The process's optimizers, with the moments that they have now."""

    def __init__(self) -> None:
        found = _instances(nnx.Optimizer) if (nnx := library()) else []
        self._optimizers = [
            (each, jax.tree.leaves(each.opt_state)) for each in found if hasattr(each, "opt_state")
        ]

    def check(self, leaves: list[Any]) -> None:
        """`leaves` are the state's after an update."""
        kept = set(map(id, leaves))
        for optimizer, before in self._optimizers:
            known = kept | set(map(id, before))
            if not known.issuperset(map(id, jax.tree.leaves(optimizer.opt_state))):
                raise FailureError(
                    "an nnx.Optimizer has made a step but is not in the state, so a failure would "
                    "lose its moments; give it too, as in Replica((model, optimizer))"
                )
