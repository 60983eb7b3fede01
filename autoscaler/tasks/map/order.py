"""Puts outputs in the order of their inputs, for `map -k`."""

from __future__ import annotations


class InputOrder:
    def __init__(self) -> None:
        self._next_number = 1
        self._held: dict[int, int | None] = {}

    def add(self, number: int, output_id: int | None) -> list[int]:
        """Takes an input that has ended, with its output if it has any. Returns the outputs whose turn has come."""
        self._held[number], due = output_id, []
        while self._next_number in self._held:
            if output_id := self._held.pop(self._next_number):
                due.append(output_id)
            self._next_number += 1
        return due

    def take_held(self) -> list[int]:
        """Returns, in order, the outputs that wait for an input which has not ended."""
        held, self._held = self._held, {}
        return [output_id for _, output_id in sorted(held.items()) if output_id]
