import pytest

import unstuck


@pytest.fixture
def installed():
    unstuck.install()
    yield
    unstuck.uninstall()
