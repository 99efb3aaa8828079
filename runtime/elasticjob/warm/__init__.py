"""Warm starts: training processes are forked from one that has already done their imports."""
