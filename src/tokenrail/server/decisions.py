"""OpenAI's /v1/decisions: the probabilities of the answers to some questions about one input."""

import fastapi

from tokenrail.errors import RequestError, reason_of
from tokenrail.grammar.schema.options import Option
from tokenrail.models.base import Abilities
from tokenrail.server.decisions_body import (
    Asked,
    ChoiceQuestion,
    Data,
    DecisionsBody,
    Predicate,
    text_of_input,
    text_of_parts,
)
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.tasks.decide import Decider, Question
from tokenrail.tasks.driver import Call, Task
from tokenrail.tasks.questions import which_label, yes_or_no


def _question(asked: Asked, place: str) -> Question:
    instructions = text_of_parts(asked.instructions, f"{place}.instructions")
    if isinstance(asked, Predicate):
        if not instructions.strip():
            place = f"{place}.instructions"
            raise Refusal(f"{place} is empty. Give a statement or a question.", place)
        return yes_or_no(instructions)
    if isinstance(asked, ChoiceQuestion):
        place = f"{place}.choices"
        options = [Option(each.value, each.description or "") for each in asked.choices]
    else:
        place = f"{place}.levels"
        options = [Option(each.label, each.description or "") for each in asked.levels]
    if len({option.value for option in options}) < len(options):
        raise Refusal(f"{place} has the same one twice. Make each unique.", place)
    return which_label(options, instructions, is_text_first=True)


def _answer(abilities: Abilities, text: str, asked: Asked, question: Question) -> Task[Data]:
    decisions = yield from Decider([question]).score(abilities, text)
    if decisions is None:
        raise RequestError(
            "This model must reason before it answers, so no option can be scored. Use "
            "/v1/extract with an enum."
        )
    ((best, confidence, probabilities),) = decisions
    assert probabilities
    answer: Data = {"type": asked.type, "name": asked.name}
    if isinstance(asked, Predicate):
        return answer | {"probability": probabilities[True]}
    if isinstance(asked, ChoiceQuestion):
        listed = [{"value": value, "probability": each} for value, each in probabilities.items()]
        return answer | {"choice": best, "confidence": confidence, "probabilities": listed}
    listed = [
        {"label": label, "value": level, "probability": each}
        for level, (label, each) in enumerate(probabilities.items())
    ]
    score = sum(level * each for level, each in enumerate(probabilities.values()))
    return answer | {"score": score, "confidence": confidence, "probabilities": listed}


def _decide(dispatcher: Dispatcher, body: DecisionsBody) -> Call[Data]:
    """Answer each question as a task of its own, so that one that fails is refused alone."""
    if not (text := text_of_input(body.input)).strip():
        raise Refusal("input is empty. Give the text to decide about.", "input")
    questions = [_question(each, f"questions.{at}") for at, each in enumerate(body.questions)]
    outcomes = yield [
        _answer(dispatcher.model.abilities, text, asked, question)
        for asked, question in zip(body.questions, questions, strict=True)
    ]
    if all(outcome.error for outcome in outcomes):
        outcomes[0].unwrap()
    answers = [
        {"type": "refusal", "name": asked.name, "error": reason_of(error)} if error else answer
        for asked, (answer, error, _) in zip(body.questions, outcomes, strict=True)
    ]
    answered = (each for each, outcome in zip(questions, outcomes, strict=True) if outcome.value)
    texts = [text, *(question.prompt_about("") for question in answered)]
    read = sum(len(dispatcher.tokenizer.encode_plain(each)) for each in texts)
    usage: Data = {"input_tokens": read, "output_tokens": 0, "total_tokens": read}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    return {"answers": answers, "model": dispatcher.settings.served_model_name, "usage": usage}


def decisions_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/decisions")
    async def decide(body: DecisionsBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.model)
        call, count = _decide(dispatcher, body), len(body.questions)
        return json_response(await dispatcher.run_tasks(call, client, count, "questions"))

    return router
