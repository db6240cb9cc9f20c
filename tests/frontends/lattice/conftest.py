import warnings

import pytest


@pytest.fixture(autouse=True)
def _without_warnings_about_the_exporter():
    warnings.filterwarnings("ignore", ".*torch-lattice")
