"""Runs inside torchrun: joins rounds, and reports how the processes fare."""
