"""One run of `tune`: score the model, train an adapter, score and calibrate it, and write it."""

import contextlib
import dataclasses
import hashlib
import json
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tokenrail.api.progress import ProgressBar
from tokenrail.api.service import Service
from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.checkpoint.tuning_file import write_tuning
from tokenrail.tasks.evaluate import evaluate
from tokenrail.tasks.evaluation import Evaluation
from tokenrail.tasks.examples import Example
from tokenrail.tasks.tuned import recorded_schema
from tokenrail.tuning import data
from tokenrail.tuning.adapter import Adapter
from tokenrail.tuning.answers import form_for
from tokenrail.tuning.calibration import calibration_from
from tokenrail.tuning.folder import TunedFolder
from tokenrail.tuning.sequences import TrainingSequence
from tokenrail.tuning.trainer import Trainer
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.tuning import Tuning, digest_of_text

# Seconds between two lines of progress, where those go to a log.
_LOG_SECONDS = 30


class Run:
    """Bad input raises when it is made. With `is_masked` False, it has the plain loss."""

    def __init__(
        self,
        base: Checkpoint,
        schema: JsonSchema,
        examples: list[Example],
        output: Path,
        progress: bool | None = None,
        is_masked: bool = True,
    ) -> None:
        self._base, self._schema, self._is_masked = base, schema, is_masked
        self._progress = progress
        split = data.split(examples, data.usable(schema, examples))
        self._trained = {index: examples[index] for index in split.trained}
        self._held_out = {index: examples[index] for index in split.held_out}
        self._tuning = Tuning(
            recorded_schema(schema),
            form_for(schema, examples),
            texts=tuple(sorted({digest_of_text(text) for text, _ in examples})),
        )
        given = json.dumps(
            [base.name, dataclasses.asdict(self._tuning), _unordered(examples), is_masked]
        )
        self._folder = TunedFolder(output, hashlib.sha256(given.encode()).hexdigest()[:16])
        self._folder.require_usable()

    def finish(self, minutes: float) -> None:
        """Train for at most so long, with any earlier run's time, and write the folder."""
        with contextlib.ExitStack() as stack:
            with _loaded(self._base.name) as untuned:
                model, tuning = untuned.local_model("tune"), self._tuning
                trained = data.sequences_of(model, self._schema, tuning, self._trained)
                held_out = data.sequences_of(model, self._schema, tuning, self._held_out)
                stack.enter_context(self._folder.claimed())
                state = self._folder.saved_state()
                before = state["f1_before"] if state else self._before(untuned)
            del untuned, model
            print(f"F1 before tuning: {before:.2f}, on {len(self._held_out)} held-out examples.")
            self._train(trained, held_out, minutes, state, before)
            write_tuning(self._folder.staging, tuning)
            with _loaded(str(self._folder.staging)) as tuned:
                after = self._evaluated(tuned)
            calibration = calibration_from(after.judged())
            tuning = dataclasses.replace(
                tuning, calibration=calibration, f1_before=before, f1_after=after.f1
            )
            write_tuning(self._folder.staging, tuning)
        self._report(before, after)

    def _before(self, untuned: Service) -> float:
        """What the caller would get with the same examples and no tuning."""
        if self._folder.has_another_run():
            print("The folder has an unfinished run on other input. This one begins anew.")
        with warnings.catch_warnings(action="ignore"):
            return self._evaluated(untuned, examples=self._trained.values()).f1

    def _evaluated(self, service: Service, **options: Any) -> Evaluation:
        call = evaluate(service.model.abilities, self._held_out.values(), self._schema, **options)
        with contextlib.closing(ProgressBar(self._progress)) as bar:
            return service.run(call, bar)

    def _train(
        self,
        trained: list[TrainingSequence],
        held_out: list[TrainingSequence],
        minutes: float,
        state: dict[str, Any] | None,
        before: float,
    ) -> None:
        longest = max(len(sequence.tokens) for sequence in trained)
        # The same input gives the same adapter, and the caller's generator stays as it was.
        with torch.random.fork_rng(), self._bar(minutes) as bar:
            torch.manual_seed(0)
            adapter = Adapter(self._base, longest, self._is_masked)
            trainer = Trainer(adapter, trained, held_out)
            if state:
                trainer.restore(state)
                bar.write(f"Resuming after step {trainer.progress.steps}.")

            def save() -> None:
                self._folder.save_state(trainer.state() | {"f1_before": before})

            def on_step(was_checked: bool) -> None:
                progress = trainer.progress
                epochs = progress.steps / trainer.steps_of_an_epoch
                note = f"epoch {epochs:.1f}, {progress.doubt:.2f} wrong tokens a held-out answer"
                bar.set_postfix_str(note if progress.doubt < math.inf else "", refresh=False)
                bar.update(min(progress.seconds, 60 * minutes) - bar.n)
                if was_checked:
                    save()

            try:
                trainer.run(60 * minutes, on_step)
            except KeyboardInterrupt:
                save()
                bar.write("Stopped. Run it again, with the same input and output, to go on.")
                raise
        progress = trainer.progress
        why = "the held-out ones stopped improving" if progress.has_converged else "the time was up"
        spent = f"{len(self._trained):,} examples for {progress.seconds / 60:.1f} minutes"
        print(f"Trained on {spent}, until {why}.")
        adapter.save(self._folder.staging)

    def _bar(self, minutes: float) -> tqdm:
        return tqdm(
            total=60 * minutes,
            bar_format="Training: {bar} {n:.0f} of at most {total:.0f} s{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else _LOG_SECONDS,
            disable=self._progress is False,
            leave=False,
        )

    def _report(self, before: float, after: Evaluation) -> None:
        low, high = after.interval
        print(
            f"F1 after tuning: {after.f1:.2f} ({low:.2f} to {high:.2f}). Wrote {self._folder.path}."
        )
        if after.f1 <= before:
            print(
                "Tuning did not help: the untuned model does as well when extract is given the "
                "examples. Use that, or give more examples or minutes."
            )


def _unordered(data: Any) -> Any:
    """JSON data with its lists sorted, as a set has another order in each process."""
    if isinstance(data, dict):
        return {key: _unordered(value) for key, value in data.items()}
    return sorted(map(_unordered, data), key=json.dumps) if isinstance(data, list | tuple) else data


@contextlib.contextmanager
def _loaded(name: str) -> Iterator[Service]:
    service = Service(model=name)
    try:
        yield service
    finally:
        service.close()
