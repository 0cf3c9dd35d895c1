import pytest

from remask.models import prepare
from tests.goldens import ROOT


@pytest.fixture
def golden_engine(probed):
    """Makes an engine on a family's golden checkpoint, and gives its runtime too."""
    return lambda family, **limits: probed(prepare(ROOT / family), **limits)
