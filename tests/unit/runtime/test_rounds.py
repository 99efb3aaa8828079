"""Properties of the round function."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from elasticjob.coordinator.managed.ranks import assign_ranks, choose_contacts
from elasticjob.coordinator.rounds.selection import Situation, next_round
from elasticjob.protocol.messages import AgentState, Intent, PodInfo, Standing

NOW = 100.0
PODS = list("abcdefg")


@st.composite
def cases(draw):
    standings = st.sampled_from([Standing.STARTING] * 4 + list(Standing))
    replicas = draw(st.integers(1, len(PODS)))
    intent = Intent(
        pods={pod: PodInfo(draw(standings)) for pod in PODS},
        replicas=replicas,
        minimum=draw(st.integers(1, replicas)),
        readmit=draw(st.booleans()),
        settle_seconds=draw(st.sampled_from([0, 30])),
        cooldown_seconds=draw(st.sampled_from([0, 30])),
        allowed_sizes=draw(st.sampled_from([[], [], [1, 2, 4], [3, 6]])),
        after_checkpoint=draw(st.integers(0, 4)) == 0,
    )
    last = draw(st.lists(st.sampled_from(PODS), unique=True))
    running = bool(last) and draw(st.booleans())
    states = {pod: draw(st.sampled_from(["ready", "ready", "ready", "silent", "left", "new"])) for pod in PODS}
    busy = {pod for pod in last if states[pod] == "ready" and (running or draw(st.integers(0, 9)) == 0)}
    times = st.sampled_from([0.0, 90.0])
    return intent, Situation(
        last=last,
        running_since=draw(times) if running else None,
        ready={pod: draw(times) for pod in PODS if states[pod] == "ready" and pod not in busy},
        busy=busy,
        left={pod for pod in PODS if states[pod] == "left"},
        past_members={*last, *draw(st.sets(st.sampled_from(PODS)))},
        prepared={pod for pod in PODS if states[pod] != "new"},
        unaccounted=[pod for pod in PODS if states[pod] == "silent"] if draw(st.booleans()) else [],
        saved_at=draw(st.sampled_from([-1.0, 95.0])),
    )


rounds = cases().map(lambda case: (*case, next_round(*case, NOW))).filter(lambda case: isinstance(case[2], list))


@given(rounds)
def test_sizes_stay_in_bounds_with_wanted_pods_only(case):
    intent, situation, members = case
    assert intent.minimum <= len(members) == len(set(members)) <= intent.replicas
    assert len(members) in (intent.allowed_sizes or [len(members)])
    assert set(members) <= set(intent.wanted()) & {*situation.ready, *situation.busy}


@given(rounds)
def test_survivors_keep_their_order_ahead_of_newcomers(case):
    _, situation, members = case
    survivors = [pod for pod in situation.last if pod in members]
    assert members[: len(survivors)] == survivors


@given(rounds, st.sets(st.sampled_from(PODS)))
def test_surplus_pods_take_the_last_ranks_and_push_no_survivor_out(case, surplus):
    intent, situation, plain = case
    pods = {name: dataclasses.replace(pod, surplus=name in surplus) for name, pod in intent.pods.items()}
    members = next_round(dataclasses.replace(intent, pods=pods), situation, 1000)
    assert members == sorted(members, key=surplus.__contains__)
    assert len(members) == len(plain)
    assert set(members) & set(situation.last) == set(plain) & set(situation.last)
    assert len(set(members) - surplus) >= len(set(plain) - surplus)


@given(rounds)
def test_never_two_worlds(case):
    intent, situation, members = case
    stopped = {*situation.left, *situation.ready}
    assert set(members) & set(situation.last) or all(
        pod in stopped or not intent.may_run(pod) for pod in situation.last
    )
    assert len(situation.unaccounted) < intent.minimum


@given(rounds)
def test_a_running_round_ends_only_for_growth_that_is_ready_or_a_size_that_is_not_allowed(case):
    intent, situation, members = case
    if situation.running_since is None:
        assert not set(members) & situation.busy
    elif not (newcomers := set(members) - set(situation.last)):
        assert intent.fit(len(situation.last)) < len(situation.last)
    else:
        assert not intent.after_checkpoint or situation.saved_at > 0
        assert newcomers <= situation.ready.keys()
        assert situation.running_since + intent.cooldown_seconds <= NOW
        assert intent.readmit or not newcomers & situation.past_members


@given(cases())
def test_no_timer_holds_up_a_regrouping_or_lasts_for_ever(case):
    intent, situation = case
    now = 1000 if situation.running_since is not None or not situation.last else NOW
    assert getattr(next_round(intent, situation, now), "reason", "") not in ("Settling", "Cooldown")


def peers_with(procs):
    return {f"pod-{i}": AgentState(f"ip-{i}", n, master_port=i + 1) for i, n in enumerate(procs)}


@given(st.lists(st.integers(1, 16), min_size=1, max_size=100))
def test_ranks_are_unique_and_dense(procs):
    peers = peers_with(procs)
    assignments = assign_ranks(7, peers, list_hosts=False).values()
    ranks = [
        assignment.first_rank + local
        for assignment, count in zip(assignments, procs, strict=True)
        for local in range(count)
    ]
    assert ranks == list(range(sum(procs)))
    assert [assignment.index for assignment in assignments] == list(range(len(procs)))
    assert {
        (assignment.world_size, assignment.master_address, assignment.master_port) for assignment in assignments
    } == {(sum(procs), "ip-0", 1)}


@given(st.integers(1, 200))
def test_reachability_costs_each_pod_at_most_three_connections_each_way(size):
    peers = peers_with([1] * size)
    contacts = choose_contacts(peers)
    called = [contact.pod for of_pod in contacts.values() for contact in of_pod]
    assert {len(of_pod) for of_pod in contacts.values()} == {called.count(pod) for pod in peers} == {min(3, size - 1)}


@given(st.permutations(list("aabwwww")), st.sets(st.integers(0, 6)), st.integers(0, 7))
def test_groups_are_whole_and_come_first(roles, absent, survivors):
    pods = {f"{role}{n}": PodInfo(Standing.STARTING, group=role.strip("w")) for n, role in enumerate(roles)}
    present = [pod for n, pod in enumerate(pods) if n not in absent]
    intent = Intent(pods, replicas=4, minimum=2, groups={"b": 1, "a": 2})
    last = present[:survivors][::-1]
    decision = next_round(intent, Situation(last=last, ready=dict.fromkeys(present, 0.0)), NOW)
    letters = "".join(sorted((pod[0] for pod in present), key="baw".index))
    if letters.startswith("baaww"):
        assert decision == sorted(last + present[survivors:], key=lambda pod: "baw".index(pod[0]))
    else:
        assert decision.reason == "BelowMinimum"


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 16)), min_size=1, max_size=20))
def test_each_role_has_dense_ranks_of_its_own(pods):
    members = {str(n): AgentState("ip", procs, role=role) for n, (role, procs) in enumerate(pods)}
    assignments = assign_ranks(1, members, list_hosts=False)
    for role in {role for role, _ in pods}:
        own = [(assignments[pod], state.procs) for pod, state in members.items() if state.role == role]
        ranks = [
            assignment.first_rank + local - assignment.role_offset
            for assignment, procs in own
            for local in range(procs)
        ]
        assert ranks == list(range(own[0][0].role_size))
