import pytest

from remask.loading.models import prepare_bundle
from tests.goldens import ROOT


@pytest.fixture
def golden_engine(probed):
    """Makes an engine on a family's golden checkpoint, and gives its runtime too."""
    return lambda family, **limits: probed(prepare_bundle(ROOT / family), **limits)
