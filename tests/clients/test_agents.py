"""The official OpenAI and Anthropic clients, as agents use them, on a model with a tool-aware template.

The clients build their objects without checking them, so every reply and event is also validated strictly.
"""

import json
import os
from typing import Any, Literal
from unittest import TestCase

import anthropic
import openai
from common import TIMEOUT_SECONDS
from pydantic import BaseModel, ConfigDict, TypeAdapter

URL = os.environ["TOOL_SERVER_URL"]
CONNECTION = {"api_key": "unused", "max_retries": 0, "timeout": TIMEOUT_SECONDS}
MODEL = "a-name-of-the-clients"
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}

QUESTION = {"role": "user", "content": "What is the capital of France?"}
WEATHER_QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
WEATHER = "It is raining in Paris."


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]
    is_capital: bool


TOOL = {"name": "weather", "description": "Tells the weather in a city."}
SCHEMA = Place.model_json_schema()


class ClientTest(TestCase):
    def whole(self, resource: Any, kind: Any, **request: Any) -> Any:
        """An unstreamed reply, validated as a `kind`."""
        raw = resource.with_raw_response.create(**GREEDY, **request)
        reply = TypeAdapter(kind).validate_json(raw.http_response.read(), strict=True)
        self.assertNotEqual(reply.model, MODEL)
        return reply

    def events(self, resource: Any, kind: Any, **request: Any) -> list[Any]:
        """The events of a stream, each validated as a `kind`. The clients have no types for `[DONE]` and pings."""
        with resource.with_streaming_response.create(**GREEDY, **request, stream=True) as raw:
            data = [line.removeprefix("data: ") for line in raw.iter_lines() if line.startswith("data: {")]
        adapter = TypeAdapter(kind)
        return [adapter.validate_json(each, strict=True) for each in data if json.loads(each).get("type") != "ping"]

    def assert_answer(self, whole: str, pieces: list[str]) -> None:
        self.assertIn("Paris", whole)
        self.assertEqual("".join(pieces), whole)
        self.assertGreater(len(pieces), 2)


class ChatCompletions(ClientTest):
    def setUp(self) -> None:
        self.api = self.enterContext(openai.OpenAI(base_url=f"{URL}/v1", **CONNECTION)).chat.completions
        self.reply, self.event = openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk

    def test_text(self) -> None:
        request = {"messages": [QUESTION], "max_tokens": 20}
        whole = self.whole(self.api, self.reply, **request).choices[0].message.content
        self.assert_answer(whole, [e.choices[0].delta.content for e in self.events(self.api, self.event, **request)])

    def test_a_schema(self) -> None:
        reply = self.api.parse(**GREEDY, messages=[QUESTION], response_format=Place)
        self.assertIsInstance(reply.choices[0].message.parsed, Place)

    def test_a_tool_round_trip(self) -> None:
        tools = [openai.pydantic_function_tool(Place, **TOOL)]
        choice = {"type": "function", "function": {"name": "weather"}}
        request = {"messages": [WEATHER_QUESTION], "tools": tools, "tool_choice": choice}
        first = self.whole(self.api, self.reply, **request).choices[0]
        self.assertEqual(self.events(self.api, self.event, **request)[-1].choices[0].finish_reason, "tool_calls")
        with self.api.stream(**GREEDY, **request) as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        place = Place.model_validate_json(first.message.tool_calls[0].function.arguments)
        self.assertEqual((call.function.name, call.function.parsed_arguments), ("weather", place))

        messages = [WEATHER_QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
        last = self.whole(self.api, self.reply, messages=messages, tools=tools, tool_choice="none", max_tokens=20)
        self.assertTrue(last.choices[0].message.content)
        self.assertGreater(last.usage.prompt_tokens_details.cached_tokens, 50)


class Responses(ClientTest):
    def setUp(self) -> None:
        self.api = self.enterContext(openai.OpenAI(base_url=f"{URL}/v1", **CONNECTION)).responses
        self.reply, self.event = openai.types.responses.Response, openai.types.responses.ResponseStreamEvent

    def test_text(self) -> None:
        request = {"input": QUESTION["content"], "max_output_tokens": 20}
        events = self.events(self.api, self.event, **request)
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        self.assert_answer(self.whole(self.api, self.reply, **request).output_text, pieces)

    def test_reasoning_that_is_cut_short(self) -> None:
        events = self.events(self.api, self.event, input=[QUESTION], reasoning={"effort": "high"}, max_output_tokens=4)
        response = events[-1].response
        self.assertEqual((response.status, [item.type for item in response.output]), ("incomplete", ["reasoning"]))

    def test_a_schema(self) -> None:
        with self.api.stream(**GREEDY, input=[QUESTION], text_format=Place) as stream:
            self.assertIsInstance(stream.get_final_response().output_parsed, Place)

    def test_a_tool_round_trip(self) -> None:
        tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": True}]
        request = {"input": [WEATHER_QUESTION], "tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
        (call,) = self.whole(self.api, self.reply, **request).output
        self.assertEqual(self.events(self.api, self.event, **request)[-1].type, "response.completed")
        with self.api.stream(**GREEDY, **request) as stream:
            (streamed,) = stream.get_final_response().output
        self.assertEqual((streamed.name, streamed.arguments), ("weather", call.arguments))
        Place.model_validate_json(call.arguments)

        items = [WEATHER_QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}]
        last = self.whole(self.api, self.reply, input=items, tools=tools, tool_choice="none", max_output_tokens=20)
        self.assertTrue(last.output_text)
        self.assertGreater(last.usage.input_tokens_details.cached_tokens, 50)

    def test_a_custom_tool(self) -> None:
        tools = [{"type": "custom", "name": "say", "description": "Says a city's name."}]
        choice = {"type": "custom", "name": "say"}
        request = {"input": [QUESTION], "tools": tools, "tool_choice": choice, "max_output_tokens": 100}
        (call,) = self.whole(self.api, self.reply, **request).output
        events = self.events(self.api, self.event, **request)
        pieces = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        self.assertEqual((call.type, call.input), ("custom_tool_call", "".join(pieces)))
        self.assertTrue(call.input)


class Messages(ClientTest):
    def setUp(self) -> None:
        self.api = self.enterContext(anthropic.Anthropic(base_url=URL, **CONNECTION)).messages
        self.reply, self.event = anthropic.types.Message, anthropic.types.RawMessageStreamEvent

    def test_text(self) -> None:
        request = {"messages": [QUESTION], "max_tokens": 20}
        events = self.events(self.api, self.event, **request)
        reply = self.whole(self.api, self.reply, **request)
        self.assert_answer(reply.content[0].text, [e.delta.text for e in events if e.type == "content_block_delta"])
        count = self.api.count_tokens(model=MODEL, messages=[QUESTION]).input_tokens
        self.assertEqual(count, reply.usage.input_tokens + reply.usage.cache_read_input_tokens)

    def test_thinking_that_is_cut_short(self) -> None:
        request = {"messages": [QUESTION], "thinking": {"type": "adaptive"}, "max_tokens": 4}
        self.assertEqual(self.events(self.api, self.event, **request)[-2].delta.stop_reason, "max_tokens")
        self.assertEqual([block.type for block in self.whole(self.api, self.reply, **request).content], ["thinking"])

    def test_a_schema(self) -> None:
        reply = self.api.parse(**GREEDY, messages=[QUESTION], output_format=Place, max_tokens=100)
        self.assertIsInstance(reply.parsed_output, Place)

    def test_a_tool_round_trip(self) -> None:
        tools = [{**TOOL, "input_schema": SCHEMA}]
        choice = {"type": "tool", "name": "weather"}
        request = {"messages": [WEATHER_QUESTION], "tools": tools, "tool_choice": choice, "max_tokens": 100}
        first = self.whole(self.api, self.reply, **request)
        self.assertEqual(self.events(self.api, self.event, **request)[-2].delta.stop_reason, "tool_use")
        with self.api.stream(**GREEDY, **request) as stream:
            (call,) = stream.get_final_message().content
        self.assertEqual((call.name, call.input), ("weather", first.content[0].input))
        Place.model_validate(call.input)

        result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
        messages = [WEATHER_QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        none = {"type": "none"}
        last = self.whole(self.api, self.reply, messages=messages, tools=tools, tool_choice=none, max_tokens=20)
        self.assertTrue(last.content[0].text)
        self.assertGreater(last.usage.cache_read_input_tokens, 50)

    def test_a_refusal(self) -> None:
        with self.assertRaises(anthropic.BadRequestError) as refusal:
            self.api.create(model=MODEL, messages=[QUESTION], max_tokens=-1)
        error = anthropic.types.ErrorResponse.model_validate(refusal.exception.body).error
        self.assertIn("max_tokens", error.message)
