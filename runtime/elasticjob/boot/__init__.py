"""What a pod runs first. It makes the runtime available in an unchanged image."""

FIRST_PROCESS_VARIABLE = "ELASTICJOB_FIRST_PROCESS"  # the pid of the container's command, where that is not 1
