"""A call's stages are separate backend calls, which every backend must join up."""

import json


def tool(name, key, values):
    parameters = {"type": "object", "properties": {key: {"enum": values}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_the_chosen_tool_gets_its_own_arguments(chat):
    tools = [tool("get_weather", "city", ["Oslo", "Lima"]), tool("get_price", "item", ["tea"])]
    ask = {"tools": tools, "tool_choice": "required", "temperature": 0, "max_tokens": 100}
    reply = chat.chat("What is the weather in Oslo?", **ask)
    function = reply["choices"][0]["message"]["tool_calls"][0]["function"]
    assert function["name"] == "get_weather"
    assert json.loads(function["arguments"]) == {"city": "Oslo"}
