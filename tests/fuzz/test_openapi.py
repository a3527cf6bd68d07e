"""Holds the server to its `/openapi.json`. `cargo xtask ci fuzz` runs this; FUZZ_SEED and FUZZ_EXAMPLES vary it."""

import json
import os
import unittest
from collections import Counter
from typing import Any

import hypothesis
import requests
import schemathesis
from hypothesis import strategies
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

URL = os.environ["SERVER_URL"]
KEY = {"Authorization": f"Bearer {os.environ['SERVER_KEY']}"}
SEED = int(os.environ.get("FUZZ_SEED", "1"))
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "40"))
TIMEOUT_SECONDS = 120
CHECKS = [not_a_server_error, checks.status_code_conformance, checks.content_type_conformance]
DOCUMENT = requests.get(f"{URL}/openapi.json", timeout=TIMEOUT_SECONDS).json()


def example(operation: dict[str, Any]) -> dict[str, Any]:
    name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    return DOCUMENT["components"]["schemas"][name]["examples"][0]


def check_reply(operation: dict[str, Any], status: int, media_type: str, text: str) -> None:
    """The reply, or each of its events, has its schema and reports no failure of the server's."""
    schema = operation["responses"][str(status)]["content"][media_type]["schema"]
    validator = Draft202012Validator({**schema, "components": DOCUMENT["components"]})
    if media_type == "application/json":
        validator.validate(json.loads(text))
    elif media_type == "text/event-stream":
        data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        events = [json.loads(each) for each in data if each != "[DONE]"]
        assert "error" not in events[-1] and events[-1].get("type") != "response.failed", events[-1]
        for event in events[:20] + events[20:][-5:]:
            validator.validate(event)


class OpenApi(unittest.TestCase):
    def test_the_document_is_valid(self) -> None:
        OpenAPIV31SpecValidator(DOCUMENT).validate()

    def test_the_key_is_needed_where_the_document_says(self) -> None:
        for path, item in DOCUMENT["paths"].items():
            ((method, operation),) = item.items()
            body = example(operation) if method == "post" else None
            for headers, expected in [({}, 200 if operation.get("security") == [] else 401), (KEY, 200)]:
                reply = requests.request(method, URL + path, json=body, headers=headers, timeout=TIMEOUT_SECONDS)
                self.assertEqual(reply.status_code, expected, path)
                check_reply(operation, expected, reply.headers["content-type"].split(";")[0], reply.text)

    def test_generated_requests_are_answered_or_refused(self) -> None:
        schema = schemathesis.openapi.from_dict(DOCUMENT)
        for path, item in DOCUMENT["paths"].items():
            if "post" in item:
                with self.subTest(path):
                    statuses = self.fuzz(schema[path]["post"], item["post"])
                    print(f"{path}: {dict(statuses)}")
                    self.assertGreater(statuses[200], EXAMPLES / 2, "too few requests were served")

    def fuzz(self, route: Any, operation: dict[str, Any]) -> Counter[int]:
        statuses: Counter[int] = Counter()

        def call(case: Any) -> None:
            reply = case.call(base_url=URL, headers=KEY, timeout=TIMEOUT_SECONDS)
            case.validate_response(reply, checks=CHECKS)
            text = reply.content.decode()
            check_reply(operation, reply.status_code, reply.headers["content-type"][0].split(";")[0], text)
            statuses[reply.status_code] += 1

        for mode in schemathesis.GenerationMode:

            @hypothesis.seed(SEED)
            @hypothesis.settings(
                max_examples=EXAMPLES,
                deadline=None,
                database=None,
                phases=[hypothesis.Phase.generate],
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(route.as_strategy(generation_mode=mode), strategies.booleans())
            def run(case: Any, stream: bool) -> None:
                call(case)
                # Among many generated fields one is nearly always refused, so each also goes into the example alone.
                for name, value in case.body.items() if isinstance(case.body, dict) else []:
                    case.body = {**example(operation), "stream": stream, name: value}
                    call(case)

            run()
        return statuses
