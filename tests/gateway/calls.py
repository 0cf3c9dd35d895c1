"""Bodies and readers that the gateway's tests share."""

import json

CHAT = "/v1/chat/completions"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"prompt": "1, 2, 3,", "max_tokens": 2000, "regex": "[0-9, ]{9000}", "temperature": 1}
REGION = "def add(a, b):\n    return a + b"
EDIT = f"""<|recently_viewed_code_snippets|>
<|/recently_viewed_code_snippets|>

<|current_file_content|>
current_file_path: sums.py
import math
<|code_to_edit|>
{REGION}<|cursor|>
<|/code_to_edit|>
print(add(1, 2))
<|/current_file_content|>

<|edit_diff_history|>
<|/edit_diff_history|>
"""


def user(text):
    return [{"role": "user", "content": text}]


def events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, done, rest = (each.removeprefix("data: ") for each in response.text.split("\n\n"))
    assert (done, rest) == ("[DONE]", "")
    return list(map(json.loads, data))


def joined(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(c["text"] if "text" in c else c["delta"].get("content", "") for c in choices)
