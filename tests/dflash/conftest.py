import pytest

from remask.decoding.dflash_drafter import DFlashDrafter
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

    monkeypatch.setattr(DFlashDrafter, "propose", recording)
    return made
