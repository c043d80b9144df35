import asyncio

import uvloop

pytest_plugins = ["tests.servers", "tests.server.puppet"]


def pytest_asyncio_loop_factories(config, item):
    """A server inside a test runs on the loop that `motet serve` uses. Transports differ."""
    if "puppet" in item.fixturenames:
        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}
