"""A TCP proxy in front of Mosquitto that imitates a broken network, RabbitMQ or NATS."""

import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from steadfuse_services.launcher.servers import LOOPBACK

CONNECT = 1
PUBLISH = 3
SUBSCRIBE = 8


def read_varint(data, index):
    """Return an MQTT variable-length integer and the index after it. Raise IndexError if it is incomplete."""
    value = 0
    for shift in range(0, 28, 7):
        value |= (data[index] & 0x7F) << shift
        index += 1
        if data[index - 1] < 0x80:
            break
    return value, index


def read_string(data, index):
    end = index + 2 + int.from_bytes(data[index : index + 2])
    return data[index + 2 : end].decode(), end


@dataclass(eq=False)
class Connection:
    client: socket.socket
    broker: socket.socket
    has_session: bool = False
    is_mqtt5: bool = False
    is_half_closed: bool = False
    subscriptions: dict = field(default_factory=dict)  # the QoS by topic filter


class MqttProxy:
    """`imitates` is None, "rabbitmq" or "nats"."""

    def __init__(self, broker_port, imitates=None):
        self.broker_port = broker_port
        self.imitates = imitates
        self.connections = []
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"mqtt://{LOOPBACK}:{self.port}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def half_close_connections(self):
        """Close the clients' side of each connection, and return the connections. The broker notices nothing."""
        connections = list(self.connections)
        for connection in connections:
            connection.is_half_closed = True
            shut_down(connection.client)
        return connections

    def close(self):
        shut_down(self._listener)
        self._listener.close()
        for connection in self.connections:
            for end in (connection.client, connection.broker):
                shut_down(end)
                end.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                connection = Connection(client, socket.create_connection((LOOPBACK, self.broker_port)))
                self.connections.append(connection)
                threading.Thread(target=self._relay, args=[connection], daemon=True).start()

    def _relay(self, connection):
        buffers = {connection.client: b"", connection.broker: b""}
        with suppress(OSError, ValueError):  # select raises ValueError for a closed socket
            while data := (source := select.select(list(buffers), [], [])[0][0]).recv(65536):
                buffers[source] = self._forward_packets(connection, source, buffers[source] + data)
        shut_down(connection.client)
        if not connection.is_half_closed:
            shut_down(connection.broker)

    def _forward_packets(self, connection, source, data):
        """Forward the complete packets in `data`, and return the remaining bytes."""
        while True:
            try:
                length, start = read_varint(data, 1)
            except IndexError:
                return data
            if len(data) < start + length:
                return data
            packet = data[: start + length]
            data = data[start + length :]
            if source is connection.client:
                connection.broker.sendall(self._rewrite_request(connection, packet, start))
            elif self._is_delivered(connection, packet, start):
                connection.client.sendall(packet)

    def _rewrite_request(self, connection, packet, start):
        packet_type = packet[0] >> 4
        if packet_type == CONNECT:
            connection.is_mqtt5 = packet[start + 6] == 5
            connection.has_session = not packet[start + 7] & 2
        elif packet_type == SUBSCRIBE:
            index = start + 2
            if connection.is_mqtt5:
                index = sum(read_varint(packet, index))
            while index < len(packet):
                topic_filter, index = read_string(packet, index)
                connection.subscriptions[topic_filter] = packet[index] & 3
                index += 1
        elif packet_type == PUBLISH:
            topic, end = read_string(packet, start)
            if self.imitates == "nats" and {".", " "} & set(topic):
                raise ConnectionAbortedError
            if self.imitates == "rabbitmq":
                return packet[: start + 2] + topic.replace(".", "/").encode() + packet[end:]
        return packet

    def _is_delivered(self, connection, packet, start):
        if self.imitates != "rabbitmq" or packet[0] >> 4 != PUBLISH or not packet[0] & 1:
            return True
        topic, end = read_string(packet, start)
        if topic in connection.subscriptions:
            return True
        if packet[0] & 6:  # Send a PUBACK, so that the dropped message does not stay in flight.
            connection.broker.sendall(b"\x40\x02" + packet[end : end + 2])
        return False


def shut_down(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
