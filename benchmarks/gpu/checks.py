"""Whether each kernel, and the model's graphs, give the right answer on this GPU."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenrail.kernels.attention import AttentionShape
from tokenrail.kernels.cuda import checks

HEADER = ["Check", "Result"]
FAILED = "**failed**"
_ATTENTIONS = {
    "Llama 3": AttentionShape(torch.bfloat16, 32, 8, 128, 128),
    "Gemma 2": AttentionShape(torch.bfloat16, 16, 8, 256, 256, is_windowed=True, is_capped=True),
    "gpt-oss": AttentionShape(torch.bfloat16, 64, 8, 64, 64, is_windowed=True, has_sinks=True),
    "GLM-5": AttentionShape(torch.bfloat16, 64, 1, 576, 512, is_windowed=True),
}


@torch.inference_mode()
def _logprob_gaps(llm: Any, model: Any) -> tuple[float, float]:
    """The mean distance from transformers' logprobs: the engine's, and that of rounding alone.

    Rounding's is between transformers' two attentions.
    """
    prompts = [list(range(100 + row, 110 + 40 * row)) for row in range(4)]
    own, rounded = [], []
    for result in llm.generate(prompts, max_tokens=24, min_tokens=24, seed=0, logprobs=0):
        output, expected = result.outputs[0], []
        ids = torch.tensor([result.prompt_token_ids + output.token_ids], device=model.device)
        for attention in ("eager", "sdpa"):
            model.set_attn_implementation(attention)
            logits = model(ids[:, :-1], logits_to_keep=24).logits[0].float()
            expected.append(logits.log_softmax(1)[range(24), output.token_ids].cpu())
        own.append(torch.tensor([entry.logprob for entry in output.logprobs]) - expected[1])
        rounded.append(expected[0] - expected[1])
    return float(torch.cat(own).abs().mean()), float(torch.cat(rounded).abs().mean())


def rows(llm: Any, model: Any) -> Iterator[list[str]]:
    device, dtype = model.device, torch.bfloat16
    results = {
        "Sampler": checks.sampler_works(device),
        "Norm": checks.norm_works(device, dtype, 4096),
        "Rotation": checks.rotary_works(device, dtype, (32, 8), 128, 128),
        "Gated activation": checks.gate_works(device, dtype, 14_336, "silu"),
    }
    for name, shape in _ATTENTIONS.items():
        results[f"Attention as in {name}"] = checks.attention_works(device, shape)
    own, rounded = _logprob_gaps(llm, model)
    graphs = getattr(llm._engine.runner, "graphs", None)
    results["Steps replay graphs"] = bool(graphs and graphs.is_on and graphs.replays > 20)
    gaps = f"{own:.3f}; between its own two attentions, {rounded:.3f}"
    results[f"Logprobs are transformers' (mean gap {gaps})"] = own < 2 * rounded + 0.01
    for name, passed in results.items():
        yield [name, "passed" if passed else FAILED]
