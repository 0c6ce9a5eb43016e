"""Constrained rollouts for RL, sampled in the trainer's own process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenrail.api.llm import LLM
from tokenrail.cursor.backends import compile_constraint
from tokenrail.errors import RequestError
from tokenrail.kernels.pytorch import unpack_bitmask
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import as_constraint

__all__ = ["constrained_logprobs", "rollout_func", "sequence_bitmask"]

_TRAINER_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def rollout_func(constraint: Any, **sampling: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A `rollout_func` for TRL's `GRPOTrainer`, which samples under the masks alone.

    `constraint` may be a function from a prompt to its constraint. `sampling` overrides the
    trainer's settings. Reward functions also get `valid` and `constrained_logprobs`.
    """
    engines: dict[int, LLM] = {}

    def roll_out(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        model = trainer.accelerator.unwrap_model(trainer.model)
        if id(model) not in engines:
            engines.clear()
            engines[id(model)] = LLM(model, tokenizer=trainer.processing_class)
        llm, settings = engines[id(model)], trainer.args
        options: dict[str, Any] = {name: getattr(settings, name, None) for name in _TRAINER_OPTIONS}
        options |= {"max_tokens": settings.max_completion_length, **sampling}
        is_function = callable(constraint) and not isinstance(constraint, type)
        options["constraint"] = [
            constraint(prompt) if is_function else constraint for prompt in prompts
        ]
        options |= {"on_length": "truncate", "jump_forward": False, "logprobs": 0}
        if isinstance(prompts[0], str):
            results = llm.generate(prompts, **options)
        else:
            results = llm.chat(
                prompts,
                chat_template_kwargs=getattr(settings, "chat_template_kwargs", None),
                **options,
            )
        outputs = [result.outputs[0] for result in results]
        entries = [output.logprobs or [] for output in outputs]
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [[entry.logprob for entry in of_output] for of_output in entries],
            "constrained_logprobs": [
                [entry.constrained_logprob for entry in of_output] for of_output in entries
            ],
            "valid": [output.valid for output in outputs],
        }

    return roll_out


def sequence_bitmask(constraint: Any, tokenizer: Any, token_ids: Sequence[int]) -> torch.Tensor:
    """The masks of a whole output. Row `i` is the one under which `token_ids[i]` was drawn."""
    tokenizer = as_tokenizer(tokenizer)
    matcher = compile_constraint(as_constraint(constraint).for_generation(), tokenizer).matcher()
    bitmask = torch.zeros(len(token_ids), (len(tokenizer) + 31) // 32, dtype=torch.int32)
    for row, token in enumerate(map(int, token_ids)):
        matcher.fill_bitmask(bitmask, row)
        if not matcher.accept(token):
            raise RequestError(
                f"token_ids[{row}] is {token}, which the constraint forbids. Give an output "
                "without its padding."
            )
    return bitmask


def constrained_logprobs(
    logits: torch.Tensor, bitmask: torch.Tensor, token_ids: Sequence[int]
) -> torch.Tensor:
    """The tokens' logprobs under the constrained policy, with gradients.

    `logits[i]` predicts token `i`.
    """
    allowed = unpack_bitmask(bitmask.to(logits.device), logits.shape[1])
    logprobs = logits.float().masked_fill(~allowed, -torch.inf).log_softmax(1)
    return logprobs.gather(1, torch.as_tensor(token_ids, device=logits.device)[:, None])[:, 0]
