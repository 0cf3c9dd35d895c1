import pytest

from remask.decoding.device_decoders import DeviceChains
from remask.decoding.drafters.dflash import DFlashDrafter
from tests.gpu.conftest import gpus  # noqa: F401  (a fixture)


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
