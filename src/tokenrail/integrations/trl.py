"""Constrained rollouts for RL, sampled in the trainer's own process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenrail.api.llm import LLM
from tokenrail.bitmask import word_count
from tokenrail.cursor.backends import compile_constraint
from tokenrail.errors import RequestError
from tokenrail.kernels.pytorch import unpack_bitmask
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import as_constraint
from tokenrail.types.results import Result

__all__ = ["constrained_logprobs", "rollout_func", "sequence_bitmask"]

_TRAINER_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def rollout_func(constraint: Any, **sampling: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A `rollout_func` for TRL's `GRPOTrainer`, which samples under the masks alone.

    `constraint` may be a function from a prompt to its constraint. `sampling` overrides the
    trainer's settings. Chats get the trainer's tools and chat template. Reward functions also get
    `valid` and `constrained_logprobs`.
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
        constraints = [constraint(prompt) if is_function else constraint for prompt in prompts]
        options |= {"on_length": "truncate", "jump_forward": False, "logprobs": 0}
        if isinstance(prompts[0], str):
            results = llm.generate(prompts, constraint=constraints, **options)
        else:
            results = _chat(llm, prompts, constraints, options, trainer)
        outputs = [result.outputs[0] for result in results]
        entries = [output.logprobs or [] for output in outputs]
        logprobs = [[entry.logprob for entry in of_output] for of_output in entries]
        # After a tool's result TRL samples by itself. Without vLLM it then has no logprobs to add
        # to these, and would raise.
        has_later_turns = getattr(trainer, "tools", None) and not trainer.use_vllm
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": None if has_later_turns else logprobs,
            "constrained_logprobs": [
                [entry.constrained_logprob for entry in of_output] for of_output in entries
            ],
            "valid": [output.valid for output in outputs],
        }

    return roll_out


def _chat(
    llm: LLM, chats: list[Any], constraints: list[Any], options: dict[str, Any], trainer: Any
) -> list[Result[Any]]:
    """Answer the chats under the template and the tools with which the trainer would."""
    variables = dict(getattr(trainer.args, "chat_template_kwargs", None) or {})
    # TRL swaps in a template of its own where the model's rewrites earlier turns.
    if template := getattr(trainer, "chat_template", None):
        variables["chat_template"] = template
    # Each environment has its own tools.
    names, tools = [None] * len(chats), {None: getattr(trainer, "tools", None)}
    if getattr(trainer, "environment_factories", None):
        names, tools = trainer._batch_environments, trainer._env_tools
    results: dict[int, Result[Any]] = {}
    for name in dict.fromkeys(names):
        rows = [row for row, each in enumerate(names) if each == name]
        defaults: dict[str, Any] = {"tools": tools[name] or None, "chat_template_kwargs": variables}
        answers = llm.chat(
            [chats[row] for row in rows],
            constraint=[constraints[row] for row in rows],
            **defaults | options,
        )
        results.update(zip(rows, answers, strict=True))
    return [results[row] for row in range(len(chats))]


def sequence_bitmask(constraint: Any, tokenizer: Any, token_ids: Sequence[int]) -> torch.Tensor:
    """The masks of a whole output. Row `i` is the one under which `token_ids[i]` was drawn."""
    tokenizer = as_tokenizer(tokenizer)
    matcher = compile_constraint(as_constraint(constraint).for_generation(), tokenizer).matcher()
    bitmask = torch.zeros(len(token_ids), word_count(len(tokenizer)), dtype=torch.int32)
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
