"""Starts a dashboard process on a `LocalSite`, and sends HTTP requests to it."""

import http.client
import json
from contextlib import closing, suppress
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from steadfuse_services.launcher import servers
from tests.support.live_servers import wait_until


class DashboardClient:
    def __init__(self, site, *arguments, command=("serve", "dashboard")):
        self.port = servers.find_free_port(0)
        self.url = f"http://{servers.LOOPBACK}:{self.port}/"
        self.process = site.start_steadfuse(*command, *arguments, "--port", self.port)
        self.wait_until_listening()

    def wait_until_listening(self):
        def is_responding():
            with suppress(ConnectionError):
                return self.send_request("/icon.svg")

        wait_until(is_responding, "the dashboard", timeout_s=120)

    def send_request(self, path, body=None, headers=None, **query):
        with closing(http.client.HTTPConnection(servers.LOOPBACK, self.port, timeout=60)) as connection:
            target = f"{path}?{urlencode(query)}" if query else path
            connection.request("GET" if body is None else "POST", target, body, headers or {})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def post_action(self, headers=None, **form):
        body = json.dumps({"asset": "pump"} | form)
        return self.send_request("/act", body, {"Content-Type": "application/json"} | (headers or {}))

    def get_metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.send_request("/metrics", headers=headers).text)
        samples = (sample for family in families for sample in family.samples)
        return next(
            (sample.value for sample in samples if sample.name == f"steadfuse_{name}" and sample.labels == labels), None
        )

    def wait_for_services(self, *services, headers=None):
        for name in services:
            wait_until(
                lambda name=name: self.get_metric("service_up", headers, service=name), f"the dashboard to see {name}"
            )
