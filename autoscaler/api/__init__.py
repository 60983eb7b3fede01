"""The Python API: `Pool`, `Client` and their asyncio forms."""
