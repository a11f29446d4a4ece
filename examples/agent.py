"""An agent that answers with two tools, through OpenAI's client.

flowg serve hf:ibm-granite/granite-4.0-350m
python examples/agent.py "What is 17 times 23?"
"""

import datetime
import os
import sys
from typing import cast

import openai
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel

QUESTION = "What is 1234 times 5678, and which day of the week was 1969-07-20?"
MOST_STEPS = 8


class Multiply(BaseModel):
    """Multiplies two whole numbers."""

    a: int
    b: int

    def run(self) -> str:
        return str(self.a * self.b)


class Weekday(BaseModel):
    """Tells the day of the week of a date."""

    date: datetime.date

    def run(self) -> str:
        return self.date.strftime("%A")


# These tools are strict, so the server holds the arguments to their schemas.
tools = [openai.pydantic_function_tool(tool, name=tool.__name__.lower()) for tool in (Multiply, Weekday)]
url, key = os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"), os.getenv("OPENAI_API_KEY", "none")
client = openai.OpenAI(base_url=url, api_key=key)
messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": " ".join(sys.argv[1:]) or QUESTION}]

for _ in range(MOST_STEPS):
    message = (
        client.chat.completions.parse(model="any", messages=messages, tools=tools, temperature=0).choices[0].message
    )
    if not message.tool_calls:
        print(message.content)
        break
    messages.append(cast(ChatCompletionMessageParam, message))
    for call in message.tool_calls:
        result = cast(Multiply | Weekday, call.function.parsed_arguments).run()
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
else:
    sys.exit(f"no answer after {MOST_STEPS} steps")
