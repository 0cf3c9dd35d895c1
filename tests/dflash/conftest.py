import pytest

from remask import Engine
from remask.decoding.device_decoders import DeviceChains
from remask.decoding.drafters.dflash import DFlashDrafter
from remask.engine.draft_model import DraftSetup
from remask.loading.selection import choose
from tests.dflash.golden import HEAD, LIMITS, ON_GPU, TARGET
from tests.gpu.conftest import gpus  # noqa: F401  (a fixture)
from tests.probe import DRAFTER_LATENCY, FIXED_LATENCY


@pytest.fixture
def drafts(monkeypatch):
    """Every draft that a head makes, as (the text up to its anchor, its tokens)."""
    made, propose = [], DFlashDrafter.propose

    def recording(self, state, most, masks):
        text, draft = tuple(state.tokens), (yield from propose(self, state, most, masks))
        if draft.chain:
            made.append((text, [each.token for each in draft.chain]))
        return draft

    def recording_on_device(self, step, result):
        if draft := result.inputs()[1:]:
            made.append((tuple(self.state.tokens), draft))
        return accept(self, step, result)

    accept = DeviceChains.accept
    monkeypatch.setattr(DeviceChains, "accept", recording_on_device)
    monkeypatch.setattr(DFlashDrafter, "propose", recording)
    return made


@pytest.fixture
def load(request):
    def open_engine(runtime="native", head=HEAD, precision="fp32", target=TARGET, **limits):
        if runtime in ON_GPU:
            request.getfixturevalue("gpus")
        setup = choose(
            target, runtime=runtime, precision=precision, drafter=head, **LIMITS | limits
        )
        drafter = DraftSetup(setup.drafter, setup.draft_runtime, DRAFTER_LATENCY) if head else None
        return Engine(setup.bundle, setup.limits, setup.runtime, FIXED_LATENCY, drafter)

    return open_engine
