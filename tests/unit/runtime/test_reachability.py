from elasticjob.agent.network import Reachability, hold_free_port
from elasticjob.protocol.messages import Contact
from tests.support.waiting import wait_for


def test_a_finding_holds_for_its_own_round_only():
    checker, peer = (Reachability("127.0.0.1", lambda: None) for _ in range(2))
    with hold_free_port("127.0.0.1") as deaf:
        contacts = [Contact("up", "127.0.0.1", peer.port), Contact("down", *deaf.getsockname())]
        assert wait_for(lambda: checker.unreachable(1, contacts)) == ["down"]
        deaf.listen()
        assert checker.unreachable(2, contacts) == []
