"""The private names and the patches of TRL. Each function also takes a Trainer that is not TRL's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from elasticjob.upstream import torchrun
from elasticjob.upstream.patches import around_each_call, overriding
from elasticjob.upstream.support import Library

LIBRARY = Library("trl", "1.20", "1.20")
SEPARABLE = ("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")  # whose losses add up over the samples
_PAIRWISE_LOSSES = {"sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down"}
_TOKENS = "_total_train_tokens"
_REFUSAL = "_elasticjob_refusal"


def has_separable_loss(trainer: Any) -> bool:
    if not any(kind.__name__ == "DPOTrainer" for kind in type(trainer).__mro__):
        return True
    kinds = trainer.args.loss_type
    return {*([kinds] if isinstance(kinds, str) else kinds)} <= _PAIRWISE_LOSSES


def tokens(trainer: Any) -> int:
    """TRL's own count, which its log shows as num_tokens."""
    return int(vars(trainer).get(_TOKENS, 0))


def set_tokens(trainer: Any, count: int) -> None:
    if _TOKENS in vars(trainer):
        setattr(trainer, _TOKENS, count)
        if "num_tokens" in (logged := getattr(trainer, "_metrics", {}).get("train", {})):
            logged["num_tokens"] = [count]


def count_tokens(batch: Any) -> int:
    if not hasattr(batch, "get"):
        return 0
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    return int(mask.sum()) if mask is not None else 0 if positions is None else positions.numel()


# Trainers that generate their own samples, as GRPO does


def _generates(trainer: Any) -> bool:
    return bool(getattr(trainer.args, "steps_per_generation", None))


def why_fixed(trainer: Any) -> str:
    if not _generates(trainer):
        return ""
    if getattr(trainer.args, "use_vllm", False):
        return "vLLM is set up for one number of ranks"
    return LIBRARY.why_not(["args.generation_batch_size", "args.num_generations", "_buffered_inputs"], trainer)


def generation_batch(trainer: Any, ranks: int, saved: int) -> int:
    """The rows that so many ranks together generate at once. 0 for a Trainer that generates none."""
    if not _generates(trainer):
        return 0
    args = trainer.args
    if saved and ranks != args.world_size:
        return saved
    if refusal := vars(args).get(_REFUSAL):
        raise ValueError(refusal)
    return int(args.generation_batch_size // args.world_size * ranks)


def evaluation_batch(trainer: Any, ranks: int) -> int:
    """The rows of so many ranks together. 0 if it does not evaluate."""
    return ranks * trainer.args.per_device_eval_batch_size if trainer.args.eval_strategy != "no" else 0


def set_generation(trainer: Any, rows: int, steps: int, ranks: int, world_size: int) -> None:
    args = trainer.args
    args.generation_batch_size, args.steps_per_generation = rows, steps
    args.per_device_eval_batch_size = evaluation_batch(trainer, ranks) // world_size or args.per_device_eval_batch_size


@contextlib.contextmanager
def keeping_settings(trainer: Any) -> Iterator[None]:
    names = ("generation_batch_size", "steps_per_generation", "per_device_eval_batch_size")
    before = {name: getattr(trainer.args, name) for name in names if _generates(trainer)}
    try:
        yield
    finally:
        vars(trainer.args).update(before)


def put_off_size_check(module: Any) -> None:
    """The config refuses a world size that does not suit its batch. The saved state may know a batch that does."""

    def check(original: Callable[[Any], None], args: Any) -> None:
        steps = args.steps_per_generation
        try:
            original(args)
        except ValueError as error:
            if "divisible by" not in str(error):
                raise
            args.generation_batch_size, args.steps_per_generation = None, steps
            with overriding(args, world_size=args.num_generations * (getattr(args, "num_generations_eval", 0) or 1)):
                original(args)
            setattr(args, _REFUSAL, str(error))

    name = module.__name__.rpartition(".")[2].partition("_")[0].upper() + "Config"
    if LIBRARY.allows("resizing a Trainer that generates", [f"{name}.__post_init__"], module):
        around_each_call(getattr(module, name), "__post_init__", check)


def launch_in_job(command_module: Any) -> None:
    """With at most one GPU, `trl sft` runs its script without torchrun. Each pod would then train alone."""
    if LIBRARY.allows("joining the job from `trl` with one GPU", ["subprocess.run"], command_module):
        torchrun.replace_run(command_module, lambda command, env: torchrun.launch_program(command))
