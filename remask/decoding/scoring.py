"""The logprobs of a prompt's own tokens, from passes that run before its decoder's."""

from remask.decoding.state import Decoder, DecodingState
from remask.forward import ForwardPass, text_layout
from remask.sampling import Sampler
from remask_client import Request

_CHUNK = 128  # positions, each of which gets a row of logits


def with_prompt_logprobs(state: DecodingState, vocab: int, decoder: Decoder) -> Decoder:
    """A bitmask forces each row's token, and a logprob is the model's own whatever was forced."""
    prompt = state.tokens[: state.prompt_length]
    sampler = Sampler(Request(prompt=[0], top_logprobs=state.request.top_logprobs), 0)
    for start in range(0, len(prompt) - 1, _CHUNK):
        targets = prompt[start + 1 : start + 1 + _CHUNK]
        ids, rows = prompt[start : start + len(targets)], range(len(targets))
        bitmasks = [(1 << token).to_bytes(-(-vocab // 32) * 4, "little") for token in targets]
        sampling = sampler.at_offsets([], [], rows, 0, bitmasks)
        result = yield ForwardPass(
            start, ids, text_layout(start, len(ids)), rows, sampling, len(ids)
        )
        state.prompt_scores += [(result.logprob(row), result.top_logprobs(row)) for row in rows]
        state.passes = 0  # these are prefill
    yield from decoder
