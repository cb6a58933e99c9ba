"""Calls a server with the official OpenAI and Anthropic SDKs.

Each line of stdin is a JSON object that describes one call. Its result is one line of stdout.
"""

import json
import sys
from collections.abc import Generator
from contextlib import closing
from typing import Any

import anthropic
import openai

Call = dict[str, Any]


def stream_text(call: Call) -> Generator[str, None, None]:
    """Yields each text delta. It fails on a chat chunk without choices, as user code does."""
    options = {"api_key": call["key"], "default_headers": call["headers"], "timeout": 60}
    messages: Any = [{"role": "user", "content": "Hello"}]
    if call["api"] == "messages":
        with anthropic.Anthropic(base_url=call["url"], **options).messages.stream(
            model="large-1", max_tokens=4096, messages=messages
        ) as message_stream:
            yield from message_stream.text_stream
        return
    client = openai.OpenAI(base_url=call["url"] + "/v1", **options)
    if call["api"] == "responses":
        with client.responses.create(model="large-1", input=messages, stream=True) as events:
            yield from (e.delta for e in events if e.type == "response.output_text.delta")
        return
    with client.chat.completions.create(model="large-1", messages=messages, stream=True) as chunks:
        yield from filter(None, (chunk.choices[0].delta.content for chunk in chunks))


def run_call(call: Call) -> dict[str, Any]:
    result: dict[str, Any] = {"delta_count": 0}
    try:
        with closing(stream_text(call)) as deltas:
            for _ in deltas:
                result["delta_count"] += 1
                if result["delta_count"] == call["disconnect_after"]:
                    break
    except (openai.APIError, anthropic.APIError) as error:
        result["exception"] = type(error).__name__
        result["body"] = error.body
        result["type"] = getattr(error, "type", None)
        result["code"] = getattr(error, "code", None)
    return result


for line in sys.stdin:
    print(json.dumps(run_call(json.loads(line))), flush=True)
