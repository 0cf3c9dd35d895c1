"""Says how one surface would break the users of another."""


def breaks(released, today, path=()):
    """Additions pass, unless they are required. Lists may grow, and other values must stay."""
    where = " > ".join(path)
    if isinstance(released, dict):
        for name, facts in released.items():
            if name not in today:
                yield f"{where}: {name} is gone"
            elif name != "required":
                yield from breaks(facts, today[name], (*path, name))
            elif today[name] and not facts:
                yield f"{where} is now required"
        for name in today.keys() - released.keys():
            if isinstance(today[name], dict) and today[name].get("required"):
                yield f"{where}: {name} is new and required"
    elif isinstance(released, list):
        yield from (f"{where}: {item} is gone" for item in released if item not in today)
    elif released != today:
        yield f"{where} was {released!r}, and is {today!r}"
