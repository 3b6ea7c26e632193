import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _checked(leaves_nothing):
    pass


@pytest.fixture
def events():
    return []
