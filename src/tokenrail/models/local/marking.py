"""The engine's request for a `Marking`."""

from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.local.rounds import Rounds
from tokenrail.models.marking import MarkedCopy


def mark(builder: RequestBuilder, copy: MarkedCopy, prompt: list[int], beginning: str) -> Rounds:
    """Have the model write the marked copy after `prompt` and `beginning`."""
    bias = dict(copy.sampling.logit_bias)
    for text, amount in copy.biases.items():
        tokens = builder.tokens_after(builder.encode_label("a"), text)
        # Some tokenizers have a token for the space alone.
        token = tokens[-1] if text.startswith(" ") else tokens[0]
        bias[token] = bias.get(token, 0.0) + amount
    params = copy.sampling.model_copy(update={"logit_bias": bias})
    request = builder.of_probe(prompt, beginning, copy.recognizer, params, lambda *_: False)
    (output,) = yield [request]
    entries = output.logprobs or []
    return copy.output(output.text, [(request.bytes_of(each.token_id), each) for each in entries])
