"""`python -m elasticjob.agent COMMAND...` is `launcher: Operator`: it runs the command once for each process."""

import os
import sys

from elasticjob.upstream import torchrun

if __name__ == "__main__":
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # torchrun passes -u
    torchrun.launch_program(sys.argv[1:])
