export const CHAT_EXAMPLES = [
  "Write a Python class for a stack, with push, pop and peek.",
  "Write a Python function that checks if a number is prime.",
  "Write binary search in Python.",
  "What is the capital of France?",
];

export const INFILL_EXAMPLES = {
  "Count words": {
    prefix: "def count_words(text):\n    counts = {}\n    for word in text.split():\n",
    suffix: "\n    return counts\n",
  },
  Fibonacci: {
    prefix: 'def fibonacci(n):\n    """Return the nth Fibonacci number."""\n',
    suffix: "\n\nprint(fibonacci(10))\n",
  },
  "Sum in JavaScript": {
    prefix: "function sum(numbers) {\n  let total = 0;\n",
    suffix: "\n  return total;\n}\n",
  },
};

export const JSON_EXAMPLES = {
  "Extract a person": {
    prompt: "Extract the person as JSON: Maria Lopez is a 34-year-old engineer who lives in Madrid.",
    schema: `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "job": {"type": "string"},
    "city": {"type": "string"}
  },
  "required": ["name", "age", "job", "city"],
  "additionalProperties": false
}`,
  },
  "Describe a book": {
    prompt: "Describe the novel Pride and Prejudice as JSON.",
    schema: `{
  "type": "object",
  "properties": {
    "title": {"type": "string"},
    "author": {"type": "string"},
    "year": {"type": "integer"},
    "genres": {
      "type": "array",
      "items": {"type": "string"},
      "maxItems": 3
    }
  },
  "required": ["title", "author", "year", "genres"],
  "additionalProperties": false
}`,
  },
};
