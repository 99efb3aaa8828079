"""What each member of a new round gets: its ranks, and the peers to check."""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping

from elasticjob.protocol.messages import AgentState, Assignment, Contact, Host, Save


def assign_ranks(
    number: int,
    members: Mapping[str, AgentState],
    list_hosts: bool,
    cold: bool = False,
    keep_memory: Container[str] = (),
    in_place: bool = False,
    reached: int = 0,
    last_save: Save | None = None,
    follows_script_error: bool = False,
) -> dict[str, Assignment]:
    """`members` is in rank order."""
    states = list(members.values())
    hosts = [Host(state.address, state.procs) for state in states] if list_hosts else []
    role_sizes: collections.Counter[str] = collections.Counter()
    world_size, places = 0, []
    for state in states:
        places.append((world_size, world_size - role_sizes[state.role]))
        world_size += state.procs
        role_sizes[state.role] += state.procs
    master = states[0].address, states[0].master_port
    size = len(states)
    return {
        pod: Assignment(
            *(number, index, size, first, world_size, *master, offset, role_sizes[state.role], hosts),
            cold=cold,
            keeps_memory=pod in keep_memory,
            in_place=in_place,
            reached=reached,
            last_save=last_save,
            follows_script_error=follows_script_error,
        )
        for index, (pod, state, (first, offset)) in enumerate(zip(members, states, places))
    }


def choose_contacts(members: Mapping[str, AgentState]) -> dict[str, list[Contact]]:
    """Each pod checks its two neighbours and the pod opposite: three connections out, and three in."""
    contacts = [Contact(pod, state.address, state.contact_port) for pod, state in members.items()]
    size = len(contacts)
    steps = sorted({step % size for step in (1, -1, size // 2)} - {0})
    return {pod: [contacts[(index + step) % size] for step in steps] for index, pod in enumerate(members)}
