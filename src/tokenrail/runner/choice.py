"""Choose the fastest runner that computes what a model of transformers does."""

import functools
import logging
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from tokenrail.errors import Unsuited, describe
from tokenrail.runner import changes
from tokenrail.runner.base import Runner, RunnerOptions, announce
from tokenrail.runner.packed.hybrid import HybridRunner, runner_of
from tokenrail.runner.packed.joining import join_projections
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.packed.runner import PackedRunner
from tokenrail.runner.padded import checks as padded_checks
from tokenrail.runner.padded.runner import Caching, PaddedRunner
from tokenrail.runner.stock import caches as stock_caches
from tokenrail.runner.stock.model import has_learnt_prompt, is_causal
from tokenrail.runner.trial import LENGTH, Trial
from tokenrail.types.backend import BackendType

if TYPE_CHECKING:
    # It imports Triton, which a CPU has no use for.
    from tokenrail.runner.packed.gpu import GpuRunner

logger = logging.getLogger("tokenrail")


def runner_for(model: Any, options: RunnerOptions) -> Runner:
    with torch.inference_mode():
        runner = _stock_runner(model, options)
    if options.is_shared:
        runner.successor = functools.partial(_successor, model, options, changes.fingerprint(model))
    return runner


def _successor(model: Any, options: RunnerOptions, fingerprint: list[Any]) -> Runner | None:
    return None if changes.fingerprint(model) == fingerprint else runner_for(model, options)


def _reason(error: Exception) -> str:
    """Say why a trial's error rules a runner out, and report the error if it is tokenrail's own.

    A model is unsuited if a check says so, or if its own code refuses what the runner hands it.
    An error from tokenrail's code is a fault. The model still gets a slower runner, but never in
    silence. To run out of memory says nothing of the model, and is raised.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        raise error
    if isinstance(error, Unsuited):
        return str(error)
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    if not innermost.f_globals.get("__name__", "").startswith("tokenrail."):
        return f"its own code raised {describe(error)[:300]}"
    logger.error(
        "A fault in tokenrail keeps this model off a faster runner. Please report it.",
        exc_info=error,
    )
    return f"tokenrail raised {describe(error)[:300]}"


def _stock_runner(model: Any, options: RunnerOptions) -> Runner:
    name, trial = type(model).__name__, None
    try:
        trial = Trial(model)
        runner = _packed(model, options, trial)
    except Exception as error:
        reason, padded = _reason(error), _padded(model, trial)
        level = logging.INFO if padded.caching is Caching.JOINED else logging.WARNING
        announce(name, f"{padded.caching.value}, because {reason}", level)
        return padded
    is_cuda = options.backend is BackendType.CUDA
    if is_cuda and (faster := _on_triton(model, options, trial, runner)):
        announce(name, "on its stock layers, packed, with Triton's attention")
        return faster
    announce(name, "on its stock layers, packed")
    return runner


def _packed(model: Any, options: RunnerOptions, trial: Trial) -> PackedRunner:
    if not is_causal(model):
        raise Unsuited("its attention is not causal")
    if has_learnt_prompt(model):
        raise Unsuited("its adapter puts a prompt before every input")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise Unsuited("its weights are on several devices")
    packed = PackedModel(model, options.longest)
    if model.device.type != "meta":
        _require_known_states(trial.cache, packed)
    runner = runner_of(packed)
    trial.require_agreement(runner)
    if not (runner.attention_shapes or packed.mixers):
        raise Unsuited("it has an attention of its own")
    # Recurrent layers tell a model the order, so that its attention may need no positions.
    if not packed.mixers:
        trial.require_positions_to_matter()
    runner.end_trial()
    return runner


def _require_known_states(cache: Any, packed: PackedModel) -> None:
    """Raise `Unsuited` if the model's cache holds anything that the packed runner would lose.

    Whatever mixes tokens must keep something there, and a trial may be too short to show it.
    """
    if not (stock_caches.is_uncompressed(cache) or packed.is_sparse):
        raise Unsuited("it keeps a cache of a kind that tokenrail does not know")
    for index, layer in enumerate(cache.layers):
        if stock_caches.states_of(layer) and index not in packed.mixers:
            raise Unsuited(f"its layer {index} keeps a state that tokenrail does not know")


def _on_triton(
    model: Any, options: RunnerOptions, trial: Trial, plain: PackedRunner
) -> Runner | None:
    """Make a runner with Triton's kernels, or warn and return None if their first use fails."""
    from tokenrail.kernels.cuda.checks import attention_works

    if not all(attention_works(model.device, shape) for shape in plain.attention_shapes):
        return None
    has_hooks = changes.has_hooks(model)
    for is_fused in [False] if has_hooks else [True, False]:
        try:
            runner = _gpu_runner(model, options, trial, is_fused)
            break
        except Exception as error:
            lacking = "fused layers" if is_fused else "Triton's attention"
            logger.warning("This model runs without %s, because %s.", lacking, _reason(error))
    else:
        return None
    if has_hooks:
        runner.graphs.give_up("it has forward hooks, which a graph would not call")
    else:
        _try_graphs(runner, trial)
    sequences = options.most_sequences or runner.default_batch_size
    runner.reserve(None if options.is_shared else sequences * options.longest)
    return runner


def _gpu_runner(model: Any, options: RunnerOptions, trial: Trial, is_fused: bool) -> "GpuRunner":
    from tokenrail.runner.packed import fusion, gpu

    packed = PackedModel(model, options.longest)
    if is_fused:
        fusion.fuse(packed.view)
        if not options.is_shared:
            join_projections(packed.view)
    runner = (gpu.HybridGpuRunner if packed.mixers else gpu.GpuRunner)(packed)
    trial.require_agreement(runner)
    runner.end_trial()
    return runner


def _try_graphs(runner: "GpuRunner", trial: Trial) -> None:
    # A mixer's work depends on how the tokens are shared out among the sequences.
    if isinstance(runner, HybridRunner):
        return
    runner.graphs.is_on = True
    try:
        # The first round captures a graph, and the second replays it on other inputs.
        trial.require_agreement(runner)
        trial.require_agreement(runner, order=(1, 0))
    except Exception as error:
        runner.graphs.give_up(_reason(error))
    runner.reset()


def _cachings(model: Any, cache: Any) -> Iterator[Caching]:
    if cache is not None and not has_learnt_prompt(model):
        if stock_caches.can_join(cache) and is_causal(model):
            yield Caching.JOINED
        yield Caching.SEPARATE


def _padded(model: Any, trial: Trial | None) -> PaddedRunner:
    if trial is None:
        return PaddedRunner(model, Caching.NONE, None)
    for caching in _cachings(model, trial.cache):
        runner = PaddedRunner(model, caching, trial.cache)
        try:
            if caching is Caching.JOINED:
                padded_checks.require_harmless_padding(runner)
                padded_checks.require_hidden_padding(runner)
                # The check needs the runner to hand over several tokens at once.
                runner.splits_prompts = True
                runner.splits_prompts = padded_checks.takes_several_tokens(runner)
            # Without causality there is no one answer to compare with.
            if is_causal(model):
                trial.require_agreement(runner)
        except Exception as error:
            logger.debug("It cannot run %s, because %s.", caching.value, _reason(error))
            continue
        runner.reset()
        # A pass holds each cache as it was, joined with padding, and extended.
        growing, fixed = (4 * size // 2 for size in stock_caches.sizes_of(trial.cache))
        runner.share_memory(cell_bytes := max(growing // LENGTH, 1))
        runner.slot_cells = fixed // cell_bytes
        return runner
    return PaddedRunner(model, Caching.NONE, None)
