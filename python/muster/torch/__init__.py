"""Fault-tolerant training with PyTorch."""
