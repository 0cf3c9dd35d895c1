"""`python -m remask_client.probe [URL]` ends with status 0 if the model's loop answers."""

import argparse
import os
import sys

from remask_client import Client, RemaskError
from remask_client.client import DEFAULT_URL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default=DEFAULT_URL, help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=20, help="default: %(default)s s")
    arguments = parser.parse_args()
    # In a server's container, the keys are in the server's variable.
    keys = os.environ.get("REMASK_API_KEYS", "").replace(",", " ").split()
    try:
        with Client(arguments.url, api_key=keys[0] if keys else None) as client:
            print(client.describe(arguments.timeout)["model"])
    except RemaskError as error:
        sys.exit(error.to_wire())


if __name__ == "__main__":
    main()
