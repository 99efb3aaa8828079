"""The coordinator's turns at a real TCPStore."""

import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore

from elasticjob.coordinator.stock import stock_state
from elasticjob.coordinator.stock.polling import StockRendezvous
from elasticjob.coordinator.stock.store import Store
from elasticjob.protocol.messages import Intent, PodInfo, Standing
from elasticjob.upstream import torchrun
from tests.support.waiting import wait_for

INTENT = Intent({"pod": PodInfo(Standing.STARTING, "ip")}, 1, 1)


def store_and_client():
    store = Store("run")
    threading.Thread(target=store.open).start()  # which waits for the first caller

    def connect():
        client = TCPStore(*store.endpoint, timeout=datetime.timedelta(seconds=30))
        wait_for(lambda: store._store)
        return client

    return StockRendezvous(store, 0), connect


def test_looking_for_a_key_does_not_wake_an_agent_that_waits_for_it():
    store, client = store_and_client()
    node, writer = stock_state.Node("ip", 1, 0), client()
    state = stock_state.StockState(complete=True, participants=(node,), heartbeats={node: datetime.datetime.now()})
    writer.set(torchrun.stock_state_key("run"), stock_state.encode(state))
    key, value = torchrun.stock_role_keys("run", 0, 0)[0], b'{"local_world_size": 5}'
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(client().get, key)
        for _ in range(200):
            store.poll(INTENT, 0)
        writer.set(key, value)
        assert reading.result() == value
    assert store.poll(INTENT, 0).members[0].procs == 5


def test_garbage_in_the_store_is_reported():
    store, client = store_and_client()
    client().set(torchrun.stock_state_key("run"), b"\xff\xfe")
    assert store.poll(INTENT, 0).wait.reason == "StateUnreadable"
