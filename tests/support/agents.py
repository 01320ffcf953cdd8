"""Agents as their authors write them, with no knowledge of the trainer."""

import asyncio
import json

import openai

LOOKUP = {"name": "lookup", "description": "Looks a key up.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": LOOKUP}]
HTTP = openai.DefaultHttpxClient()  # making one for each episode would take most of a test's time


def connect(base_url):
    return openai.OpenAI(base_url=base_url, api_key="unused", http_client=HTTP)


def with_tools(prompt, base_url):
    client, messages = connect(base_url), [{"role": "user", "content": prompt.content}]
    for turn in range(3):
        message = (
            client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS, top_p=0.1).choices[0].message
        )
        replies = [
            {"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["key"]}
            for call in message.tool_calls or []
        ]
        messages += [message, *(replies or [{"role": "user", "content": "w7"}])]
        if turn == 0:  # a sub-agent, between two turns of the main one
            client.chat.completions.create(model="small", messages=[{"role": "user", "content": "w6"}], max_tokens=2)
    return len(messages[1].content or "") % 5


async def in_parallel(prompt, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:

        async def ask(word):
            messages = [{"role": "user", "content": f"{prompt.content} {word}"}]
            stream = await client.chat.completions.create(model="gpt", messages=messages, stream=True, max_tokens=4)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        return len("".join(await asyncio.gather(*map(ask, ("w5", "w6", "w7"))))) % 5


def smolagent(prompt, base_url):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    @tool
    def lookup(key: str) -> str:
        """Looks a key up.

        Args:
            key: What to look up.
        """
        return "w7"

    model = OpenAIModel("gpt", api_base=base_url, api_key="unused", client_kwargs={"http_client": HTTP})
    agent = ToolCallingAgent([lookup], model, max_steps=2, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "w5"
    return len(str(agent.run(prompt.content))) % 5
