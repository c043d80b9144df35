"""A front end in a process of its own, whose puppet engine keeps up however busy the machine is.

Pass `command=COMMAND` to `start_server`. A generation that has no small `max_new_tokens` goes on
for ever. A clip is never encoded, so whatever waits for one keeps its memory.
"""

import asyncio
import dataclasses
import logging
import os

import uvloop

from motet.engine.messages import Cancel, Pause, Submit
from motet.models import registry
from motet.server.access import Access
from motet.server.app import create_app
from motet.server.listener import listen, url_of
from motet.server.logs import configure_logging
from motet.server.web import WebServer
from tests.server.puppet import Puppet

COMMAND = ("-m", "tests.server.autopilot")


async def speak_for_ever(puppet, id):
    while id in puppet.running:
        puppet.sound(id, seconds=1)
        await asyncio.sleep(0.1)


async def obey(puppet):
    speaking = {}
    while True:
        match await puppet._queue.get():
            case Submit(id, job) if job.max_steps < 10:
                puppet.sound(id)
                puppet.finish(id)
            case Submit(id) | Pause(id, False):
                speaking[id] = asyncio.create_task(speak_for_ever(puppet, id))
            case Cancel(id) | Pause(id, True) if id in speaking:
                speaking.pop(id).cancel()


async def main():
    configure_logging()
    prompter = registry.prompter(registry.find("demo", None))
    supports = prompter.capabilities.supports | {"ref_audio"}
    prompter.capabilities = dataclasses.replace(prompter.capabilities, supports=supports)
    puppet = Puppet(prompter)
    access = Access.from_options("127.0.0.1", os.environ.get("MOTET_API_KEY"), [])
    web = WebServer(create_app(puppet.service, access))
    with listen("127.0.0.1", 0) as listener:
        logging.getLogger("motet").info("Ready at %s", url_of(listener))
        await asyncio.gather(web.serve([listener.dup() for _ in range(16)]), obey(puppet))


if __name__ == "__main__":
    uvloop.run(main())
