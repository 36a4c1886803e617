"""The tool that each assistant has, in both forms."""

import asyncio
import time

TOOL_SECONDS = 1


async def async_tool(number: int) -> str:
    """Look an item up."""
    await asyncio.sleep(TOOL_SECONDS)
    return f"item-{number}"


def plain_tool(number: int) -> str:
    """Look an item up."""
    time.sleep(TOOL_SECONDS)
    return f"item-{number}"
