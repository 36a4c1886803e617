"""How to install the libraries of an extra.

The command names the libraries themselves. This package is on no index, so asking pip for it by
name would find nothing, or somebody else's package.
"""

import shlex

# The extras that an error can ask for. A test holds them to `pyproject.toml`.
LIBRARIES = {
    "http": ["httpx>=0.27", "standardwebhooks>=1.0"],
    "openai-agents": ["openai-agents>=0.30,<0.31"],
    "prometheus": ["prometheus-client>=0.20"],
    "pydantic-ai": ["pydantic-ai-slim>=2.85,<2.86"],
    "slack": ["slack-sdk>=3.33"],
}


def how_to_install(extra: str) -> str:
    """The last sentence of an error. It has no full stop, so that the command can be copied."""
    return f"Run: pip install {shlex.join(LIBRARIES[extra])}"
