"""Muster for Lightning. Importing this package registers the strategy "muster"."""

from lightning.pytorch.strategies import StrategyRegistry

from muster.lightning._strategy import MusterStrategy

__all__ = ["MusterStrategy"]

MusterStrategy.__module__ = __name__
StrategyRegistry.register("muster", MusterStrategy, "DDP whose workers may die", override=True)
