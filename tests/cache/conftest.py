import pytest

from pretune.cache.home import edit_home


@pytest.fixture(params=["redis", "home"])
def any_store(request, pretune_home):
    if request.param == "redis":
        yield request.getfixturevalue("store")
    else:
        with edit_home(pretune_home) as plans:
            yield plans
