"""Python runs this as it starts, if this folder is on its path. It hides the models' SDKs.

The site imports each that it finds, which would be most of the time that a test takes.
"""

import gc
import os
import sys

SDKS = {"agents", "anthropic", "genai_prices", "openai", "pydantic_ai"}

sys.modules.update(dict.fromkeys(SDKS - {os.environ.get("DESK_SDK")}))

# Most of these processes do little but import, and by default look for cycles all the while.
gc.set_threshold(10_000)
