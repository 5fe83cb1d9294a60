"""Muster for Accelerate: an `Accelerator` whose workers may die."""

from muster.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]

Accelerator.__module__ = __name__
