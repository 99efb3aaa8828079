"""Draws views. A job's own text only ever enters through `plain`."""
