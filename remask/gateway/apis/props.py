"""llama-server's `/props`, from which clients read the context's size and the chat template."""

from importlib.metadata import version

from remask.gateway.apis.defaults import Defaults
from remask.gateway.apis.openai_requests import ChatBody, Object
from remask.gateway.routing.models import Catalogue

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_NONE = -1  # llama-server's word for no limit, and for a random seed


async def props(catalogue: Catalogue, defaults: Defaults, model: str | None) -> Object:
    id_, backend = catalogue.find(model)
    facts, template = await backend.describe(), await backend.query({"query": "chat_template"})
    plain = defaults.fill({"messages": [{"role": "user", "content": "?"}]})
    (chat,) = ChatBody.model_validate(plain).requests(None, "props")
    params = {name: getattr(chat, name) for name in _SAMPLING}
    params["repeat_penalty"] = chat.repetition_penalty
    params["seed"] = _NONE if chat.seed is None else chat.seed
    params["n_predict"] = params["max_tokens"] = defaults.max_new_tokens or _NONE
    return {
        "default_generation_settings": {"n_ctx": facts["max_context"], "params": params},
        "total_slots": facts["max_batch"],
        "model_alias": id_,
        "model_path": facts["model"],
        "chat_template": template.text,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"remask-{version('remask')}",
    }
