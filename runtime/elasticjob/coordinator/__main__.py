"""`python -m elasticjob.coordinator`"""

import asyncio
import logging
import os
import signal
import time

from elasticjob.coordinator.keeper import Keeper
from elasticjob.coordinator.server import Server
from elasticjob.coordinator.store import Store
from elasticjob.settings import CoordinatorSettings


async def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # All state worth keeping is in status and in the agents.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))
    settings = CoordinatorSettings.read(os.environ)
    epoch = time.time() - time.monotonic()
    store = Store(settings.listen_address, int(settings.store_port), settings.run_id, epoch)
    await Server(settings, Keeper(epoch, time.monotonic()), store).serve()


if __name__ == "__main__":
    asyncio.run(main())
