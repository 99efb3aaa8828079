"""What a pod runs first, to put the runtime in reach of an unchanged image."""
