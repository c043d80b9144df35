pytest_plugins = ["tests.servers", "tests.server.puppet"]
