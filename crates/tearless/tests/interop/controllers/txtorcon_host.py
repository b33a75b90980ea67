"""Launches `tor` with txtorcon, reads its state, and hosts a port until killed."""

import sys
from typing import Any

import txtorcon
from twisted.internet import defer, task


async def main(reactor: Any, program: str, home: str, port: int) -> None:
    tor = await txtorcon.launch(
        reactor,
        tor_binary=program,
        data_directory=home,
        control_port=f"unix:{home}/control",
        socks_port="auto",
    )
    state = await tor.create_state()
    assert state.all_routers and state.circuits and state.entry_guards
    service = await tor.create_onion_service([(80, port)])
    print(service.hostname)
    await defer.Deferred()


if __name__ == "__main__":
    task.react(main, [sys.argv[1], sys.argv[2], int(sys.argv[3])])
