"""`python -m elasticjob.coordinator`"""

import asyncio
import importlib
import logging
import os
import signal
import sys
import time

from elasticjob.coordinator.managed.round_manager import RoundManager
from elasticjob.coordinator.rendezvous import Rendezvous
from elasticjob.coordinator.server.addresses import Addresses
from elasticjob.coordinator.server.control import Server
from elasticjob.coordinator.server.store_gate import StoreGate
from elasticjob.coordinator.stock.etcd import Etcd
from elasticjob.coordinator.stock.polling import StockRendezvous
from elasticjob.coordinator.stock.store import Store
from elasticjob.protocol.settings import CoordinatorSettings


async def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # All state worth keeping is in status and in the agents.
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0))
    settings = CoordinatorSettings.read(os.environ)
    epoch = time.time() - time.monotonic()
    if settings.expects_stock:
        importlib.import_module("torch")  # before we listen: loading its libraries stalls every thread
    addresses = Addresses()
    stock: list[Rendezvous]
    if settings.etcd_endpoint:
        stock = [StockRendezvous(Etcd(settings.etcd_endpoint, settings.run_id), epoch)]
    else:
        store = Store(settings.run_id)
        gate = StoreGate(addresses, store.endpoint)
        await gate.open(settings.listen_address, int(settings.store_port))
        stock = [gate, StockRendezvous(store, epoch)]
    await Server(settings, [*stock, RoundManager(epoch, time.monotonic())], addresses).serve()
    sys.exit("the coordinator stops, because its store for the stock handler has failed")


if __name__ == "__main__":
    asyncio.run(main())
