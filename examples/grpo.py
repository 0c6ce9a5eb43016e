"""Two GRPO steps on a tiny model, whose rollouts all match a regex. `--lora` trains an adapter."""

import logging
import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import GRPOConfig, GRPOTrainer

from tokenrail import Regex
from tokenrail.integrations.trl import constrained_logprobs, rollout_func, sequence_bitmask

NUMBER = Regex(r" \d{1,3}")

# tokenrail says once how it runs the model.
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("tokenrail").setLevel(logging.INFO)

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
sample = rollout_func(NUMBER)


def checked_rollouts(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """Sample, and show that the trainer's own forward pass gives the same logprobs."""
    rollouts = sample(prompts, trainer)
    gap = 0.0
    for row, ids in enumerate(rollouts["completion_ids"]):
        sequence = torch.tensor([rollouts["prompt_ids"][row] + ids], device=model.device)
        logits = trainer.model(sequence).logits[0, -len(ids) - 1 : -1].detach()
        recomputed = {
            "logprobs": logits.log_softmax(1)[range(len(ids)), ids],
            "constrained_logprobs": constrained_logprobs(
                logits, sequence_bitmask(NUMBER, tokenizer, ids), ids
            ),
        }
        for name, values in recomputed.items():
            gap = max(gap, (values.cpu() - torch.tensor(rollouts[name][row])).abs().max().item())
    print(
        f"step {trainer.state.global_step}: all valid {all(rollouts['valid'])}, logprob gap "
        f"{gap:.1e}"
    )
    return rollouts


def nearness_to_42(completions: list[str], **_: Any) -> list[float]:
    return [-abs(int(text) - 42) / 1000 for text in completions]


with tempfile.TemporaryDirectory() as folder:
    settings = GRPOConfig(
        folder,
        max_steps=2,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model,
        reward_funcs=nearness_to_42,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": ["6 times 7 is", "The answer is"] * 2}),
        processing_class=tokenizer,
        rollout_func=checked_rollouts,
        peft_config=LoraConfig(task_type="CAUSAL_LM") if "--lora" in sys.argv else None,
    ).train()
