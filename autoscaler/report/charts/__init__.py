"""The report's SVG charts."""
