"""Reads and writes a model's weights: checkpoints, versions and adapters."""

import logging

# As soon as peft imports it, bitsandbytes asks for a package whose kernel rollq never calls.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
