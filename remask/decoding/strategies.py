"""Picks and sets up the decoder that a request asks for."""

from remask.decoding import causal
from remask.decoding.canvas import Canvas
from remask.decoding.guessing import Guesser, Odds
from remask.decoding.passes import Decoder
from remask.decoding.sampling import Sampler
from remask_client import InvalidRequest
from remask_export import Bundle

STRATEGIES = ("self_speculation", "autoregressive", "threshold")
DEFAULT_THRESHOLD = 0.9


def start_decoder(canvas: Canvas, bundle: Bundle, odds: Odds) -> Decoder:
    request = canvas.request
    sampler = Sampler(request, canvas.prompt_length)
    masks = min(request.block_size or bundle.masks, bundle.masks)
    match request.strategy:
        case None | "self_speculation":
            guesser = Guesser(sampler, odds, masks, request.copy_guesses)
            return causal.self_speculation(canvas, sampler, guesser, request.width)
        case "autoregressive":
            return causal.autoregressive(canvas, sampler)
        case "threshold" if not masks:
            raise InvalidRequest("threshold needs an adapter: `remask adapt` makes one")
        case "threshold":
            confidence = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
            return causal.threshold(canvas, sampler, masks, confidence)
    raise InvalidRequest(f"unknown strategy {request.strategy!r:.40}: use {', '.join(STRATEGIES)}")
