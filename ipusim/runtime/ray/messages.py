"""A message as bytes: for each variable its number and its count of elements, and then those elements."""

import struct
from collections.abc import Iterable

import numpy as np

from ipusim.layout.views import Variable
from ipusim.runtime.routes import Message

Pieces = list[bytes | memoryview]

_HEADER = struct.Struct("2q")
_ALIGNMENT_BYTES = 16


class Codec:
    """Sender and receiver list the same variables in the same order."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._variables = list(variables)
        self._numbers = {variable: number for number, variable in enumerate(self._variables)}

    def encode(self, message: Message) -> Pieces:
        """The pieces are yet to be joined."""
        pieces: Pieces = []
        for variable, elements in message.items():
            padding = bytes(-elements.nbytes % _ALIGNMENT_BYTES)
            pieces += _HEADER.pack(self._numbers[variable], elements.size), elements.view(np.uint8).data, padding
        return pieces

    def decode(self, data: memoryview) -> Message:
        """The arrays are views of `data`."""
        message, offset = {}, 0
        while offset < len(data):
            number, count = _HEADER.unpack_from(data, offset)
            variable = self._variables[number]
            message[variable] = elements = np.frombuffer(data, variable.storage, count, offset + _HEADER.size)
            offset += _HEADER.size + elements.nbytes + -elements.nbytes % _ALIGNMENT_BYTES
        return message
