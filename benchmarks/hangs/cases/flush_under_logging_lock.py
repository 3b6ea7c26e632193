import logging
import logging.config

from logtail import LogtailHandler
from scene import CONTROL, SERVER, play

log = logging.getLogger("job")
handler = LogtailHandler(source_token="none", host=SERVER)
log.addHandler(handler)


def main():
    log.warning("starting")
    if CONTROL:
        handler.flush()
    logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})


play(main)
