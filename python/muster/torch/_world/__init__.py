"""What the adapters for training frameworks share: a world of ranks whose size never changes.

A framework sees the ranks that the job was started with. When a rank's worker is gone, another
worker *hosts* that rank: it reads the rank's data, and makes the rank's collective calls.
"""
