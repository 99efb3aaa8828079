"""Reinforcement learning over RPC: a trainer sends its policy to every environment, and learns from their episodes.

The task is a corridor. An agent starts in the middle, and is rewarded for reaching the far end in few steps.
Each process learns its part from ROLE_NAME and ROLE_RANK.
"""

import argparse
import os

import torch
from torch.distributed import rpc

LENGTH = 9
MOST_STEPS = 24


def play(policy: torch.Tensor) -> tuple[list[int], list[int], float]:
    """One episode: the places visited, the moves made there, and the reward."""
    place, places, moves = LENGTH // 2, [], []
    while place < LENGTH - 1 and len(moves) < MOST_STEPS:
        move = int(torch.distributions.Categorical(logits=policy[place]).sample())
        places.append(place)
        moves.append(move)
        place = max(0, place + 2 * move - 1)
    return places, moves, 1 - len(moves) / MOST_STEPS


def train(environments: list[str], updates: int) -> None:
    policy = torch.zeros(LENGTH, 2, requires_grad=True)
    optimizer = torch.optim.Adam([policy], lr=0.2)
    for update in range(1, updates + 1):
        calls = [rpc.rpc_async(name, play, (policy.detach(),)) for name in environments]
        episodes = torch.futures.wait_all(calls)
        usual = sum(reward for _, _, reward in episodes) / len(episodes)
        chances = policy.log_softmax(1)
        loss = -sum((reward - usual) * chances[places, moves].sum() for places, moves, reward in episodes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update == 1 or update % 10 == 0:
            print(f"update {update}: mean reward {usual:.2f} in {len(episodes)} environments")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60)
    args = parser.parse_args()

    role, rank, world_size = os.environ["ROLE_NAME"], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    name = f"{role}-{os.environ['ROLE_RANK']}"
    print(f"{name} is rank {rank} of {world_size}")
    torch.manual_seed(rank)
    rpc.init_rpc(name, rank=rank, world_size=world_size)
    if role == "trainer":
        train([f"worker-{number}" for number in range(world_size - 1)], args.updates)
    rpc.shutdown()  # environments serve calls in here, until the trainer arrives too


if __name__ == "__main__":
    main()
