"""Turn a finished sequence into an output, and judge it."""

import math
from dataclasses import replace

from tokenrail.cursor.outline import Outline
from tokenrail.engine.reports import field_reports
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.trace import without_blanks
from tokenrail.errors import describe
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import Output

# What the mask took from a value counts half, as it is often only another spelling.
_WEIGHT_OF_REMOVED = 0.5


def output_of(sequence: Sequence) -> Output:
    request, reply = sequence.request, sequence.request.reply
    begun = request.cursor_options.begun.decode()
    whole = begun + sequence.data[: sequence.cut].decode(errors="replace")
    reasoning, answer, calls, has_calls, start = reply.split(
        whole[request.cursor_options.healed_size :]
    )
    text = answer[len(begun) :]
    output = Output(
        text=text,
        token_ids=sequence.reported_tokens(0, sequence.length),
        finish_reason=sequence.finish_reason or "error",
        value=None if sequence.error else text,
        error=sequence.error,
        reasoning=reasoning,
        tool_calls=[
            replace(call, id=sequence.id_of_call(index, call.name))
            for index, call in enumerate(calls)
        ],
    )
    if request.params.logprobs is not None:
        output.logprobs = list(filter(None, sequence.logprobs))
    if calls and output.finish_reason == "stop":
        output.finish_reason = "tool_calls"
    if reply.is_judged or has_calls:
        _judge(output, sequence, whole, answer)
        output.removed_probability = -math.expm1(sum(sequence.kept)) + 0.0
        if isinstance(reply.constraint, JsonSchema) and not calls:
            # Where the answer begins in the output's bytes. It is negative if the prompt began it.
            before = whole[: request.cursor_options.healed_size + start]
            offset = len(before.encode()) - len(request.cursor_options.begun)
            outline = Outline(document := answer.encode())
            output.removed_by_field = _removed_by_field(sequence, outline, offset)
            if output.valid and request.compiled:
                skipped = len(without_blanks(sequence.data[: max(offset, 0)])) - len(
                    without_blanks(request.cursor_options.begun)
                )
                recognizer = request.compiled.recognizer
                weight = 0.0 if request.ignores_removed else _WEIGHT_OF_REMOVED
                output.fields = field_reports(
                    document, outline, skipped, sequence.trace, recognizer, reply.source, weight
                )
    return output


def _judge(output: Output, sequence: Sequence, whole: str, answer: str) -> None:
    compiled, constraint = sequence.request.compiled, sequence.request.reply.constraint
    assert compiled
    was_stopped = output.token_ids[-1:] and output.token_ids[-1] in sequence.request.stop_ids
    if output.error:
        problem: str | None = output.error
    elif sequence.cut is not None:
        fault = compiled.recognizer.first_fault(whole)
        problem = fault and f"a stop string cut the output, and {fault[1]}"
    elif was_stopped or (sequence.cursor and sequence.cursor.is_whole):
        problem = compiled.recognizer.problem(whole)
    else:
        problem = f"the output was cut off after {sequence.length} tokens; raise max_tokens"
    if problem is None and constraint and not output.tool_calls:
        try:
            output.value = constraint.value_of(answer)
        except ValueError as error:
            problem = " ".join(str(error).split())
        except Exception as error:
            # pydantic lets through whatever else a validator raises.
            problem = f"a validator raised {describe(error)}"
    output.valid, output.error = problem is None, problem
    if problem:
        output.value = None


def _removed_by_field(sequence: Sequence, outline: Outline, offset: int) -> dict[str, float]:
    kept = {"": 0.0} | {value.pointer: 0.0 for value in outline.values}
    for start, amount in zip([0, *sequence.ends], sequence.kept, strict=False):
        if amount and start >= offset:
            kept[outline.owner_of(start - offset).pointer if outline.values else ""] += amount
    return {pointer: -math.expm1(amount) + 0.0 for pointer, amount in kept.items()}
