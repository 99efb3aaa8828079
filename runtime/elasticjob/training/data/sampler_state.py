"""What the order of an epoch follows from: the state of the samplers, and the global generators that they draw on."""

from __future__ import annotations

import base64
import contextlib
import json
import random
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from elasticjob.training.state import generators
from elasticjob.training.state.attributes import Attributes

_INNER = ("batch_sampler", "sampler", "_sampler", "dataset")  # Lightning wraps a sampler in a dataset


def _samplers(outer: object, name: str = "") -> Iterator[object]:
    if hasattr(outer, "__dict__") and (name != "dataset" or hasattr(outer, "_sampler")):
        yield outer
        for inner in _INNER:
            yield from _samplers(vars(outer).get(inner), inner)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if type(generator).__module__.startswith("numpy.random"):
        is_legacy = hasattr(generator, "get_state")
        return generator.get_state(legacy=False) if is_legacy else getattr(generator, "bit_generator", generator).state
    return None


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    elif generator is not None:
        getattr(generator, "bit_generator", generator).state = state


def _global_states() -> dict[str, Any]:
    return {name: [words.tolist(), *rest] for name, (words, *rest) in generators.capture().items() if name != "cuda"}


class SamplerState:
    """A state is text, so that a mark need not copy it and Trainer can store it."""

    def __init__(self, sampler: object) -> None:
        self._samplers = [(each, Attributes(each)) for each in _samplers(sampler)]
        self._before: dict[str, Any] = {}

    def has_drawn(self) -> bool:
        """Inside `noting` or `replaying`: whether a global generator has been used so far."""
        return self._before != _global_states()

    @contextlib.contextmanager
    def noting(self, states: list[str]) -> Iterator[None]:
        """The body draws the epoch's first batch. Then `states` gets the state from before that."""
        own = [
            [attributes.changed(), {name: state for name, it in vars(each).items() if (state := _state_of(it))}]
            for each, attributes in self._samplers
        ]
        before = self._before = _global_states()
        yield
        used = {name: state for name, state in _global_states().items() if before.get(name, state) != state}
        text = json.dumps([own, {name: before[name] for name in used}], default=lambda array: array.tolist())
        states.append(base64.b64encode(zlib.compress(text.encode())).decode())

    @contextlib.contextmanager
    def replaying(self, state: str) -> Iterator[None]:
        """The samplers stay as the body leaves them. The global generators are put back."""
        own, used = json.loads(zlib.decompress(base64.b64decode(state)))
        for (each, attributes), (changed, states) in zip(self._samplers, own):
            attributes.restore(changed)
            for name, values in states.items():
                _set_state(vars(each).get(name), values)
        present, types = generators.capture(), {"torch": torch.uint8}
        generators.restore(
            {
                name: [torch.tensor(words, dtype=types.get(name, torch.int64), device="cpu"), *rest]
                for name, (words, *rest) in used.items()
            }
        )
        self._before = _global_states()
        try:
            yield
        finally:
            generators.restore(present)
