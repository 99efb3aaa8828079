"""The private names and the patches of Hugging Face's Trainer, and the layout of its checkpoints."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from elasticjob.upstream.patches import around_calls, around_each_call
from elasticjob.upstream.support import Library

LIBRARY = Library("transformers", "4.57", "5.27")
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_STATE_FILE = "trainer_state.json"
_NOTE = "ElasticJob"  # among the states of the callbacks
_WEIGHTS = ("*.safetensors", "*model*.bin", "*.distcp", "*model_states.pt")
_OPTIMIZER = ("optimizer*", "*optim_states.pt")
_NAMES = (
    *("_maybe_log_save_evaluate", "_save_checkpoint", "_get_output_dir", "_load_from_checkpoint", "_load_rng_state"),
    *("callback_handler.on_pre_optimizer_step", "state.stateful_callbacks", "control.state", "compute_loss_func"),
    *("is_deepspeed_enabled", "is_fsdp_enabled", "args.average_tokens_across_devices", "args.eval_on_start"),
)


def check(trainer: Any) -> None:
    LIBRARY.require(_NAMES, trainer)


def install(trainer: Any, train: Callable[..., Any], loader: Callable[..., Any], loss: Callable[..., Any]) -> None:
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__ == "JITCheckpointCallback":  # saves on SIGTERM, when its peers may be gone already
            trainer.remove_callback(callback)
    for name, wrapper in (("train", train), ("get_train_dataloader", loader), ("compute_loss", loss)):
        around_each_call(trainer, name, wrapper)


def is_sharded(trainer: Any) -> bool:
    is_wrapped = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    return bool(is_wrapped or any(type(each).__name__ == "DTensor" for each in trainer.model.parameters()))


def is_at_last_step(trainer: Any) -> bool:
    return bool(trainer.state.global_step >= trainer.state.max_steps)


def is_due_on_all_ranks(trainer: Any) -> bool:
    """An evaluation, or a save by the script's settings. One that a callback asks for may be due on one rank only."""
    control, state = trainer.control, trainer.state
    is_regular = is_at_last_step(trainer) or (state.save_steps and not state.global_step % state.save_steps)
    return bool(control.should_evaluate or (control.should_save and is_regular))


def deletes_last_checkpoint(trainer: Any) -> bool:
    """After training, it keeps only the best one."""
    return bool(trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint)


def divides_loss(trainer: Any, counts_labels: bool) -> bool:
    """Whether Trainer divides a loss by the number of accumulation steps."""
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    return not (counts_labels or trainer.compute_loss_func is not None) if is_scaled is None else not is_scaled


def output_folder(trainer: Any, trial: object) -> str:
    return str(trainer._get_output_dir(trial))


Around = Callable[[Callable[[], Any]], None]  # it gets the call that it replaces


@contextlib.contextmanager
def hooked(trainer: Any, folder: str, events: Mapping[str, Around], tail: Around) -> Iterator[None]:
    """For one training. Unlike a callback, a hook can act both before and after all of the script's callbacks."""

    def on_event(hook: Around) -> Callable[..., Any]:
        def call(tell: Callable[..., Any], args: Any, state: Any, control: Any, **named: Any) -> Any:
            trainer.control = control
            hook(lambda: setattr(trainer, "control", tell(args, state, trainer.control, **named)))
            return trainer.control

        return call

    with contextlib.ExitStack() as stack:
        for name, hook in events.items():
            stack.enter_context(around_calls(trainer.callback_handler, name, on_event(hook)))
        stack.enter_context(around_calls(trainer, "_get_output_dir", lambda *args, **named: folder))
        stack.enter_context(
            around_calls(
                trainer, "_maybe_log_save_evaluate", lambda run, *args, **named: tail(lambda: run(*args, **named))
            )
        )
        stack.callback(setattr, trainer.args, "eval_on_start", trainer.args.eval_on_start)
        yield


def log_save_evaluate(trainer: Any, trial: object, ignore_keys: object, around: Around) -> None:
    """Does what `trainer.control` says is due, outside Trainer's loop. No loss is left that could be logged."""
    run, loss = trainer._maybe_log_save_evaluate.__wrapped__, sys.modules["torch"].zeros((), device=trainer.args.device)
    epoch = int(trainer.state.epoch or 0)
    around(lambda: run(loss, None, trainer.model_wrapped, trial, epoch, ignore_keys, time.time()))


def _stateful(trainer: Any) -> dict[str, list[Any]]:
    by_name: dict[str, list[Any]] = {}
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if any(kind.__name__ == "ExportableState" for kind in type(callback).__mro__):
            by_name.setdefault(type(callback).__name__, []).append(callback)
    return by_name


def small_state(trainer: Any, note: object) -> dict[str, Any]:
    """Trainer only appends to its history of logs, so the length of that is enough."""
    states = {name: [each.state() for each in alike] for name, alike in _stateful(trainer).items()}
    callbacks = {name: alike if alike[1:] else alike[0] for name, alike in states.items()} | {_NOTE: note}
    return {**vars(trainer.state), "log_history": len(trainer.state.log_history), "stateful_callbacks": callbacks}


def state_json(trainer: Any, small: dict[str, Any]) -> str:
    fields = {name: small[name] for name in trainer.state.__dataclass_fields__}
    return json.dumps({**fields, "log_history": trainer.state.log_history[: small["log_history"]]})


def restore_callbacks(trainer: Any) -> tuple[dict[str, Any], bool]:
    """From the state that Trainer has loaded. Returns our note in it, and whether the training had been stopped."""
    saved, has_stopped = trainer.state.stateful_callbacks, False
    trainer.args.eval_on_start &= not trainer.state.global_step  # it was done before the first step
    for name, alike in _stateful(trainer).items():
        states = saved.setdefault(name, [])
        # Trainer appends to such a list at each save.
        for callback, state in zip(alike, states[-len(alike) :] if isinstance(states, list) else [states]):
            if callback is trainer.control:
                has_stopped = state["args"]["should_training_stop"]
            else:
                vars(callback).update(state.get("attributes", {}))
    return saved.get(_NOTE, {}), has_stopped


@contextlib.contextmanager
def resuming_from(trainer: Any, state: str, restore_generators: Callable[[], None]) -> Iterator[str]:
    """Yields a folder that holds only Trainer's own counters. Its other loaders pass over files that are missing."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, _STATE_FILE).write_text(state)
        stack.enter_context(around_calls(trainer, "_load_from_checkpoint", lambda *args, **named: None))
        stack.enter_context(around_calls(trainer, "_load_rng_state", lambda *args, **named: restore_generators()))
        yield folder


@contextlib.contextmanager
def noting_saves(trainer: Any, note: object) -> Iterator[list[Path]]:
    """Puts the note in each checkpoint that Trainer writes meanwhile. Yields a list that gets their paths."""
    paths = []

    def save(original: Callable[..., Any], *args: Any, **named: Any) -> None:
        trainer.state.stateful_callbacks[_NOTE] = note
        original(*args, **named)
        paths.append(checkpoint_path(Path(output_folder(trainer, None)), trainer.state.global_step))

    with around_calls(trainer, "_save_checkpoint", save):
        yield paths


def save_whole(trainer: Any, note: object) -> None:
    only_model, trainer.args.save_only_model = trainer.args.save_only_model, False
    with noting_saves(trainer, note):
        trainer._save_checkpoint(trainer.model_wrapped, None)
    trainer.args.save_only_model = only_model
    trainer.accelerator.wait_for_everyone()


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def is_unfinished(checkpoint: Path) -> bool:
    """Rank 0 writes Trainer's state last."""
    try:
        json.loads((checkpoint / _STATE_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return True
    return False


def _has(checkpoint: Path, patterns: tuple[str, ...]) -> bool:
    return any(next(checkpoint.rglob(pattern), None) for pattern in patterns)


def holds_only_model(checkpoint: Path) -> bool:
    """As with `save_only_model`. It is a result, and nothing to resume from."""
    return not _has(checkpoint, (*_OPTIMIZER, "scheduler.pt", "rng_state*.pth"))


def why_not_whole(checkpoint: Path) -> str:
    """Trainer would pass over a missing optimizer without a word."""
    needed = {"weights": _WEIGHTS, "optimizer": _OPTIMIZER, "scheduler": ("scheduler.pt", "global_step*")}
    for what, patterns in needed.items():
        if not _has(checkpoint, patterns):
            return f"it holds no {what}"
    listed = []
    for index in checkpoint.glob("*.index.json"):
        try:
            listed += [checkpoint / name for name in json.loads(index.read_bytes())["weight_map"].values()]
        except (ValueError, KeyError):
            return f"{index.name} is unreadable"
    cut = (path for path in {*listed, *checkpoint.rglob("*")} if not _is_whole_file(path))
    return next((f"{path.name} is missing or cut short" for path in cut), "")


def _is_whole_file(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return zipfile.is_zipfile(path) if path.suffix in (".pt", ".pth", ".bin") else True
    try:
        with path.open("rb") as file:
            size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size)))
    except (FileNotFoundError, ValueError):
        return False
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return bool(size == 8 + length + max(ends, default=0))
