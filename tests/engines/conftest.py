"""Each test module starts one fleet, and runs the classes of `checks` that suit it.

A module provides the fixture `engines` and the constant `ROUTES`. It overrides `config`
if its fleet is not a plain pool.
"""

import pytest

pytest.register_assert_rewrite("checks", "prompts")

from pools import gateway_for, pool  # noqa: E402


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        metafunc.parametrize("route", metafunc.module.ROUTES)


@pytest.fixture
def config(engines):
    return pool(engines)


@pytest.fixture
def gateway(config):
    with gateway_for(config) as gateway:
        yield gateway
