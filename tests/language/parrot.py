"""A model that recites scripts. Its logits depend on the last token alone, so they are a table that tests can read.

Each script follows its cue, a letter that the template writes last. Its tokens straddle its markers.
"""

import json

import numpy as np
from tiny import CHARACTERS, write_gguf

WIDTH = 320
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.role == 'tool' %}{{ m.name }}#{{ m.tool_call_id }}={% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls %}<call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}'
    "</call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{{ cue }}{% endif %}"
)
CALLS = [("weather", {"city": "Oslo"}), ("clock", {"zone": 2})]
SCRIPTS = {
    "A": "It is mild today. END of report",
    "B": "<think>\nLet me see.\n</think>\n\nSeven, I am sure.",
    "C": "<think>Two tools.</think>One moment.\n"
    + "".join(f"<call>{json.dumps({'name': name, 'arguments': given})}</call>" for name, given in CALLS),
    "D": '<think>Pick a side.</think>{"side": "left"}',
    "<|fim_middle|>": "filled in",
}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {"weather": closed(city={"enum": ["Oslo", "Lima"]}), "clock": closed(zone={"enum": [1, 2]})}
SIDE = closed(side={"enum": ["left", "right"]})


def tabulate():
    """The tokens, and the logits that follow each. A character of two bytes is among them."""
    tokens, follows = [*CHARACTERS, "\n", "\xc3", "\xa9", *CONTROLS], {}
    for last, script in SCRIPTS.items():
        while script:
            size = next(
                size for size in range(4, 99) if script[:size] not in tokens and len(script[size:]) not in (1, 2)
            )
            follows[last] = last = script[:size]
            tokens.append(last)
            script = script[size:]
        follows[last] = "<|im_end|>"
    logits = np.random.default_rng(1).normal(0, 1, (len(tokens), len(tokens))).astype(np.float32)
    logits[:, len(CHARACTERS) + 1 :] -= 20
    for last, token in follows.items():
        logits[tokens.index(last), tokens.index(token)] = 30
    return tokens, logits


TOKENS, LOGITS = tabulate()
LOGPROBS = LOGITS - np.logaddexp.reduce(LOGITS.astype(np.float64), axis=1, keepdims=True)


def cue(letter, **fields):
    """The options with which an official client asks for a script."""
    return {"model": "any", "extra_body": {"chat_template_kwargs": {"cue": letter}, "temperature": 0} | fields}


def write_parrot(path, template=TEMPLATE):
    """Its one layer adds nothing to the embedding, which is one-hot."""
    sizes = {"attn_q": (64, WIDTH), "attn_k": (32, WIDTH), "attn_v": (32, WIDTH), "attn_output": (WIDTH, 64)}
    sizes |= {"ffn_up": (96, WIDTH), "ffn_gate": (96, WIDTH), "ffn_down": (WIDTH, 96)}
    tensors = {f"blk.0.{name}": np.zeros(shape) for name, shape in sizes.items()}
    tensors |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], np.ones(WIDTH))
    embedding = np.eye(len(TOKENS), WIDTH)
    tensors |= {"token_embd": embedding, "output": LOGITS.T @ embedding / WIDTH**0.5}
    metadata = {
        ".embedding_length": WIDTH,
        ".attention.key_length": 16,
        ".attention.value_length": 16,
        ".attention.layer_norm_rms_epsilon": 1e-12,
        "tokenizer.chat_template": template,
        "tokenizer.ggml.tokens": [token.replace(" ", "Ġ").replace("\n", "Ċ") for token in TOKENS],
        "tokenizer.ggml.token_type": [3 if token in CONTROLS else 1 for token in TOKENS],
    }
    tensors = {f"{name}.weight": np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return write_gguf(path, metadata=metadata, tensors=tensors, layers=1)


def spelled(prompt):
    """How many tokens a prompt has."""
    for control in CONTROLS:
        prompt = prompt.replace(control, "#")
    return len(prompt.encode())
