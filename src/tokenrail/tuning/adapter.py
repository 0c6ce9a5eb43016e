"""A model with a LoRA adapter, and its loss on some sequences."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.runner.stock.loading import from_pretrained
from tokenrail.tuning.sequences import TrainingSequence, allowed_by

_RANK = 16
# A pass has at most so many tokens, unless one sequence has more.
_TOKENS_OF_A_PASS = 2048


class Adapter:
    """With `is_masked` False, its loss is the plain cross-entropy, which a benchmark compares."""

    def __init__(self, base: Checkpoint, longest: int, is_masked: bool = True) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._is_masked, self._is_half = is_masked, _is_fast_in_bfloat16(self.device)
        model = from_pretrained(base, self.device, "bfloat16" if self._is_half else "float32", {})
        self.hidden_size: int = model.config.get_text_config().hidden_size
        self._head = model.get_output_embeddings()
        if longest > _TOKENS_OF_A_PASS:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear"
        )
        self._model = peft.get_peft_model(model, config)
        # It would be the path of the hub's cache.
        self._model.peft_config["default"].base_model_name_or_path = base.name
        self.weights = [each for each in self._model.parameters() if each.requires_grad]

    def logprobs(self, sequences: Sequence[TrainingSequence]) -> Iterator[torch.Tensor]:
        """Pass by pass, the log of the chance of each token that the model has to choose."""
        self._model.train(torch.is_grad_enabled())
        waiting = sorted(sequences, key=lambda sequence: -len(sequence.tokens))
        while waiting:
            count = max(_TOKENS_OF_A_PASS // len(waiting[0].tokens), 1)
            yield self._of_pass(waiting[:count])
            del waiting[:count]

    def count_choices(self, sequences: Sequence[TrainingSequence]) -> int:
        return sum(len(self._places(sequence)) for sequence in sequences)

    def _places(self, sequence: TrainingSequence) -> Sequence[int]:
        if self._is_masked:
            return list(sequence.masks)
        return range(sequence.prompt_length, len(sequence.tokens))

    def _of_pass(self, sequences: list[TrainingSequence]) -> torch.Tensor:
        # The padding comes last, where no token of a causal model sees it.
        each = [torch.tensor(sequence.tokens) for sequence in sequences]
        tokens = torch.nn.utils.rnn.pad_sequence(each, batch_first=True).to(self.device)
        places = [(row, at) for row, own in enumerate(sequences) for at in self._places(own)]
        rows, columns = torch.tensor(places, device=self.device).T
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._is_half),
            self._logits_only_at(rows, columns - 1),
        ):
            logits = self._model(input_ids=tokens[:, :-1], use_cache=False).logits[0].float()
        if self._is_masked:
            allowed = [allowed_by(sequences[row].masks[at], logits.shape[1]) for row, at in places]
            is_allowed = torch.from_numpy(np.stack(allowed)).to(self.device)
            logits = logits.masked_fill(~is_allowed, -torch.inf)
        return -torch.nn.functional.cross_entropy(logits, tokens[rows, columns], reduction="none")

    @contextlib.contextmanager
    def _logits_only_at(self, rows: torch.Tensor, columns: torch.Tensor) -> Iterator[None]:
        """Logits take most of a small model's memory, and few places need them."""

        def select(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            return inputs[0][rows, columns][None]

        with self._head.register_forward_pre_hook(select):
            yield

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder, save_embedding_layers=False)


def _is_fast_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
