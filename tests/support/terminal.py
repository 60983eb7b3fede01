"""A pseudo-terminal that collects what is written to it."""

import os
import pty
from contextlib import suppress


class Terminal:
    def __enter__(self):
        self._ours, self.descriptor = pty.openpty()
        os.set_blocking(self._ours, False)
        self.screen = bytearray()
        return self

    def __exit__(self, *error):
        os.close(self._ours)
        os.close(self.descriptor)

    def shows(self, text):
        with suppress(OSError):
            self.screen.extend(os.read(self._ours, 65536))
        return text.encode() in self.screen
