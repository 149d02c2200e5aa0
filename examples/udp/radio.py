"""A robot's UDP radio, and the relay that delays and drops its datagrams. Both use only loopback.

At each step, a radio sends its payload if it has one, and then `END_OF_STEP`. When all radios have done so, the relay
sends each radio the packets that are due, each after a `HEADER`, and then `END_OF_STEP`.
"""

import random
import socket
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

HEADER = struct.Struct("!HH")  # sender index, age in steps
END_OF_STEP = b""
MAX_DATAGRAM_BYTES = 65535
TIMEOUT_SECONDS = 10

Address = tuple[str, int]
Reachability = Sequence[Sequence[bool]] | None
"""`[receiver][sender]`, or None if every agent is in range of every other."""


def open_socket() -> socket.socket:
    udp_socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp_socket.bind(("127.0.0.1", 0))
    udp_socket.settimeout(TIMEOUT_SECONDS)
    return udp_socket


class Radio:
    def __init__(self, udp_socket: socket.socket, relay_address: Address) -> None:
        self.socket = udp_socket
        self.socket.connect(relay_address)  # also ignores datagrams from any other address

    def broadcast(self, payload: bytes) -> None:
        self.socket.send(payload)

    def receive(self) -> list[tuple[int, bytes, int]]:
        self.socket.send(END_OF_STEP)
        packets = []
        while (datagram := self.socket.recv(MAX_DATAGRAM_BYTES)) != END_OF_STEP:
            sender, age = HEADER.unpack_from(datagram)
            packets.append((sender, datagram[HEADER.size :], age))
        return packets


class QueuedPacket(NamedTuple):
    arrival_step: int
    sender: int
    age: int
    payload: bytes


class Relay:
    """Applies the manifest's `link`: collisions, range, and for each receiver its own loss and delay."""

    def __init__(self, udp_socket: socket.socket, addresses: list[Address], link: dict[str, Any], seed: int) -> None:
        self.socket, self.addresses, self.link, self.random = udp_socket, addresses, link, random.Random(seed)
        self.indices = {address: index for index, address in enumerate(addresses)}
        self.delay_bounds = link["delay_steps"] if isinstance(link["delay_steps"], list) else [link["delay_steps"]] * 2
        self.queues: list[list[QueuedPacket]] = [[] for _ in addresses]
        self.step = self.broadcast_count = 0

    def discard_packets(self, receiver: int) -> None:
        """A new agent receives nothing that was sent to its predecessor."""
        self.queues[receiver].clear()

    def forward_step(self, agents: Collection[int], reachable: Reachability = None) -> None:
        """Wait for the radios of all live `agents`, and answer them."""
        payloads = self._receive_payloads(agents)
        self.broadcast_count += len(payloads)
        for sender in self._resolve_collisions(sorted(payloads), reachable):
            for receiver in agents:
                is_in_range = receiver != sender and (reachable is None or reachable[receiver][sender])
                if is_in_range and self.random.random() >= self.link["drop"]:
                    delay = self.random.randint(*self.delay_bounds)
                    self.queues[receiver].append(QueuedPacket(self.step + delay, sender, delay, payloads[sender]))
        for receiver in agents:
            queue, address = self.queues[receiver], self.addresses[receiver]
            for packet in queue:
                if packet.arrival_step == self.step:
                    self.socket.sendto(HEADER.pack(packet.sender, packet.age) + packet.payload, address)
            self.socket.sendto(END_OF_STEP, address)
            self.queues[receiver] = [packet for packet in queue if packet.arrival_step > self.step]
        self.step += 1

    def _receive_payloads(self, agents: Collection[int]) -> dict[int, bytes]:
        payloads, waiting = {}, set(agents)
        while waiting:
            try:
                datagram, address = self.socket.recvfrom(MAX_DATAGRAM_BYTES)
            except TimeoutError:
                raise TimeoutError(f"the radios of agents {sorted(waiting)} did not answer") from None
            if (sender := self.indices.get(address)) not in waiting:
                continue
            if datagram == END_OF_STEP:
                waiting.remove(sender)
            else:
                payloads[sender] = datagram
        return payloads

    def _resolve_collisions(self, senders: list[int], reachable: Reachability) -> list[int]:
        """In a random order, a packet gets through if fewer than `max_senders` senders in range precede it."""
        if not self.link["max_senders"]:
            return senders
        order, successful = self.random.sample(senders, len(senders)), []
        for rank, sender in enumerate(order):
            conflicts = [reachable is None or reachable[sender][other] or reachable[other][sender] for other in order]
            if sum(conflicts[:rank]) < self.link["max_senders"]:
                successful.append(sender)
        return successful
