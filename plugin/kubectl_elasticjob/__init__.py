"""`kubectl elasticjob`, which runs on the user's machine."""
