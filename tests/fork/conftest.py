from pathlib import Path

import pytest
from composer.patches import pinned_version
from exporter.commands import ExportError
from exporter.releases import fetch_release


ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def release():
    """The pinned release's source archive, unpacked."""
    try:
        return fetch_release(pinned_version(ROOT), ROOT)
    except ExportError as error:
        pytest.skip(str(error))
