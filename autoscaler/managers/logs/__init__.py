"""Workers' output: kept in bounded files, and streamed to readers."""
