"""Launches `tor` as stem's tutorial does, and hosts a port until a line is typed."""

import sys

import stem.process
from stem.control import Controller


def main(home: str, port: int) -> None:
    socket = f"{home}/control"
    options = {
        "DataDirectory": home,
        "SocksPort": "auto",
        "ControlSocket": socket,
        "CookieAuthentication": "1",
    }
    daemon = stem.process.launch_tor_with_config(options, take_ownership=True, timeout=150)
    with Controller.from_socket_file(socket) as controller:
        controller.authenticate()
        assert controller.get_pid() == daemon.pid
        assert controller.get_conf("__OwningControllerProcess", None) is None
        service = controller.create_ephemeral_hidden_service({80: port}, await_publication=True)
        assert controller.list_ephemeral_hidden_services() == [service.service_id]
        print(f"{service.service_id}.onion")
        input()

        circuits = controller.get_circuits()
        visited = {c.rend_query for c in circuits if c.purpose == "HS_SERVICE_REND"}
        assert service.service_id in visited, circuits
        # nyx fails on a circuit that has no time.
        assert all(circuit.created for circuit in circuits)
        relays = {relay.fingerprint for relay in controller.get_network_statuses()}
        assert {hop for circuit in circuits for hop, _ in circuit.path} <= relays
        assert controller.remove_ephemeral_hidden_service(service.service_id)
    # Stem took ownership, so the daemon ends with the connection.
    assert daemon.wait(timeout=150) == 0


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
