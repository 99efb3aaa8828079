"""Pure functions from a job, its pods and its Events to what a command shows."""
