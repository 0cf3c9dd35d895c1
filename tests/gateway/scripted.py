"""A gateway in front of a backend that says what a test tells it to."""

import json

from fastapi.testclient import TestClient

from remask.gateway.app import Settings, create_app
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask_client import wire


class Scripted:
    def __init__(self, *updates, **settings):
        self.updates, self.requests = updates, []
        self.http = TestClient(create_app(Catalogue({"tiny": self}), Settings(**settings)))
        self.post = self.http.post

    async def describe(self):
        return {}

    async def call(self, request, stream):
        self.requests.append(request)
        for update in self.updates:
            if isinstance(update, Exception):
                raise update
            yield wire.decode_update(wire.encode_update(update))


def in_process(engine, names=("tiny",)):
    return TestClient(create_app(Catalogue(dict.fromkeys(names, LocalBackend(engine))), Settings()))


def named_events(response):
    assert response.status_code == 200, response.text
    found = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found
