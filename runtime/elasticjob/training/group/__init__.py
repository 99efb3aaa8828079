"""The ranks of a round, and what they do together."""
