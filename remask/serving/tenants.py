"""The name under which the engine knows an API key."""

import hmac


def tenant_of(api_key: bytes) -> str | None:
    """A digest that only the key's holder can compute. It is the same on every replica."""
    return hmac.digest(api_key, b"remask tenant", "sha256").hex()[:32] if api_key else None


def tenant_input(tenant: str | None) -> dict[str, str]:
    """To add to a query's inputs, so that it takes this tenant's turn for a thread."""
    return {"tenant": tenant} if tenant else {}
