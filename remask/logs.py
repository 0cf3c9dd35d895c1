"""Shows what the packages have to say, for the commands. A library's user sets up their own."""

import logging


def show_our_log() -> None:
    for package in ("remask", "remask_export", "remask_build"):
        logger = logging.getLogger(package)
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO)
