"""The logger to which every module writes."""

import logging

logger = logging.getLogger("feedframe")
