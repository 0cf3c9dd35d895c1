"""A server's certificate."""

import ssl
from pathlib import Path

from remask.serving.installation import ServerError


class Certificate:
    """Both files are PEM. Without `keyfile`, the key is in `certfile`."""

    def __init__(self, certfile: Path, keyfile: Path | None = None) -> None:
        self.certfile, self.keyfile = certfile, keyfile or certfile
        self.chain, self.key = self.certfile.read_bytes(), self.keyfile.read_bytes()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.context.load_cert_chain(self.certfile, self.keyfile, password="")
        except ssl.SSLError as error:
            raise ServerError(
                "--ssl-certfile and --ssl-keyfile must hold a PEM certificate and its key, "
                f"with no passphrase: {error}"
            ) from None
