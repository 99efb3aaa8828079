"""Resizing in place: a process moves from the group of one round to that of the next."""
