"""Names the supported model that is nearest to one that is refused."""

from difflib import get_close_matches

# A published model for each line of models, by the start of their names in lower case.
_EXAMPLES = {
    "qwen": "Qwen3.5, 3.6 or 3.8, such as Qwen/Qwen3.5-9B",
    "gemma": "Gemma 4, such as google/gemma-4-12B-it",
    "gpt": "gpt-oss, such as openai/gpt-oss-20b",
    "lfm": "LFM2.5, such as LiquidAI/LFM2.5-1.2B-Instruct",
    "llama": "Llama 3, such as meta-llama/Llama-3.1-8B-Instruct",
    "mistral": "Mistral, such as mistralai/Mistral-Nemo-Instruct-2407",
    "phi": "Phi-3, such as microsoft/Phi-3-mini-4k-instruct",
    "granite": "Granite 3, such as ibm-granite/granite-3.3-8b-instruct",
    "smol": "SmolLM3, HuggingFaceTB/SmolLM3-3B",
    "llada": "LLaDA2.1, such as inclusionAI/LLaDA2.1-mini",
    "nemotron": "Nemotron-Labs-Diffusion, such as nvidia/Nemotron-Labs-Diffusion-8B",
}


def nearest_model(name: str) -> str:
    """A sentence for an error about this architecture or `model_type`."""
    name = name.lower()
    lines = [line for line in _EXAMPLES if line in name]
    lines += get_close_matches(name[:7], _EXAMPLES, cutoff=0.7)
    return f"The nearest model that works is {_EXAMPLES[[*lines, 'qwen'][0]]}"
