"""First words for the prompts that a model writes for itself.

Left alone, a chat model asks few questions about code or arithmetic, so most prompts are steered.
"""

import random

_GENERAL = (
    "", "", "", "", "What", "How", "Why", "Can you", "Explain", "Describe", "Write a", "Write an",
    "Give me", "List", "Compare", "Suggest", "Imagine", "I need", "I'm", "Create a", "Discuss",
    "What are the", "How do I", "Tell me about", "Draft a", "Summarize", "Rewrite", "Who",
)  # fmt: skip
_CODE = (
    "Write a Python function that", "Write a Python function to", "Write a function",
    "Write a program that", "Implement a", "Write a Python class", "Write a JavaScript function",
    "Write a SQL query", "How do I write a", "Given a list of", "Given a string", "Given an array",
    "Fix the bug in this code:\n```python\ndef", "Finish this code:\n```python\ndef",
    "Fill in the body of this function.\n\n```python\ndef", "Write a C++ function",
    "What does this code do?\n```python\n", "Implement the function below.\n```python\ndef",
)  # fmt: skip
_ARITHMETIC = (
    "A store sells", "A train travels", "A farmer has", "A school has", "A baker", "A recipe",
    "A company", "A rectangle", "There are", "If a", "Solve", "Calculate", "Find the", "How many",
)  # fmt: skip
_PEOPLE = ("Tom", "Anna", "John", "Sarah", "Omar", "Lily", "Ben", "Maria", "Ken", "Emma")
_DEEDS = ("has", "buys", "bought", "earns", "spends", "is saving", "reads", "sold", "has 3", "runs")


def choose_opening(chance: random.Random) -> str:
    story = f"{chance.choice(_PEOPLE)} {chance.choice(_DEEDS)}"
    kinds = [chance.choice(_GENERAL), chance.choice(_CODE), chance.choice(_ARITHMETIC), story]
    return chance.choices(kinds, weights=[42, 30, 13, 15])[0]
