"""Each test module starts one fleet, and runs the classes of `checks` that suit it.

A module provides the fixtures `engines` and `config`, and the constant `ROUTES`.
"""

import pytest

pytest.register_assert_rewrite("checks", "prompts")

from pools import gateway_for  # noqa: E402


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        metafunc.parametrize("route", metafunc.module.ROUTES)


@pytest.fixture
def gateway(config):
    with gateway_for(config) as gateway:
        yield gateway
