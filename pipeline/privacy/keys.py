"""The only source of random bits: AES-256 under keys derived from a run's key."""

import json
import os
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import polars as pl
lazy from cryptography.hazmat.primitives import hashes
lazy from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
lazy from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from geography.arrays import Ints, compile_kernel

KEY_BYTES = 32
_BLOCK_BYTES = 16
_DRAWS_PER_BLOCK = _BLOCK_BYTES // 2


@dataclass(frozen=True)
class Key:
    """A secret from which all randomness of a run is derived. Whoever has it can recompute and remove the noise."""

    secret: bytes = field(repr=False)

    @classmethod
    def from_entropy(cls) -> Key:
        """Return a key of `KEY_BYTES` bytes from the operating system's cryptographic generator."""
        return cls(os.urandom(KEY_BYTES))

    @classmethod
    def from_seed(cls, seed: int) -> Key:
        """Return a reproducible key, for studies and tests only: whoever guesses `seed` can remove the noise."""
        return cls(b"tallyveil seed").derive_subkey(seed)

    def derive_subkey(self, *labels: str | int) -> Key:
        """Return an independent key for each sequence of `labels`, by HKDF-SHA256 (RFC 5869).

        HKDF's `info` is the labels as JSON, which distinguishes ("a", "b") from ("ab",). The labels determine the
        noise, so changing one changes every seeded table.
        """
        return Key(HKDF(hashes.SHA256(), KEY_BYTES, None, json.dumps(labels).encode()).derive(self.secret))


class Stream:
    """An unbounded bit string for each draw, addressed by the draw index alone. No two draws share a bit.

    The bits therefore do not depend on batch size or on the number of workers. Two streams with one key are
    identical, so each query needs its own subkey.
    """

    def __init__(self, key: Key) -> None:
        self._first_cipher = algorithms.AES(key.derive_subkey("first bits").secret)
        self._further_cipher = algorithms.AES(key.derive_subkey("further bits").secret)

    def read_first_bits(self, start: int, count: int) -> Ints:
        """Return the first 16 bits of `count` draws from index `start`: AES-CTR, eight draws per counter value."""
        counter, skipped = divmod(start, _DRAWS_PER_BLOCK)
        size = 2 * (skipped + count)
        output = np.empty(size + _BLOCK_BYTES, np.uint8)
        encryptor = Cipher(self._first_cipher, modes.CTR(counter.to_bytes(_BLOCK_BYTES, "big"))).encryptor()
        encryptor.update_into(_get_zero_buffer(size.bit_length())[:size], output.data)
        return output[2 * skipped : size].view("<u2")

    def read_first_bits_at(self, draw_indices: Ints) -> Ints:
        """Return what `read_first_bits` gives at each of `draw_indices`, by encrypting only their counter values."""
        values, positions = _list_counters(draw_indices)
        counters = np.zeros((len(values), 2), ">u8")
        counters[:, 1] = values
        blocks = Cipher(self._first_cipher, modes.ECB()).encryptor().update(counters.view(np.uint8).reshape(-1).data)
        return np.frombuffer(blocks, "<u2").take(positions)

    def read_further_bits(self, draw_indices: Ints, round_index: int) -> Ints:
        """Return 64 more bits for each of `draw_indices`: AES of the counter (draw index, `round_index`)."""
        counters = np.empty((len(draw_indices), 2), ">u8")
        counters[:, 0], counters[:, 1] = draw_indices, round_index
        blocks = Cipher(self._further_cipher, modes.ECB()).encryptor().update(counters.tobytes())
        return np.frombuffer(blocks, "<u8")[::2]

    def read_words(self, count: int) -> Ints:
        """Return the first bits as `count` uniform 32-bit words, for a step that needs no exact distribution."""
        return self.read_first_bits(0, 2 * count).view("<u4")


def hash_texts(key: Key, texts: pl.Series) -> Ints:
    """Return a pseudorandom 64-bit integer for each of `texts`, which depends only on `key` and the text.

    This is a truncated AES CBC-MAC. The first block is the length in bytes, which makes the encoding prefix-free.
    """
    lengths = texts.str.len_bytes().to_numpy()
    width = -(-int(lengths.max(initial=1)) // _BLOCK_BYTES) * _BLOCK_BYTES
    padded = np.array(texts.cast(pl.Binary).to_list(), f"S{width}")
    blocks = padded.view("<u8").reshape(len(texts), width // _BLOCK_BYTES, 2)
    encryptor = Cipher(algorithms.AES(key.secret), modes.ECB()).encryptor()

    def encrypt_blocks(words: Ints) -> Ints:
        return np.frombuffer(encryptor.update(words.astype("<u8").tobytes()), "<u8").reshape(-1, 2)

    state = encrypt_blocks(np.column_stack([lengths, np.zeros_like(lengths)])).copy()
    for block in range(blocks.shape[1]):
        has_block = lengths > block * _BLOCK_BYTES
        state[has_block] = encrypt_blocks(state[has_block] ^ blocks[has_block, block])
    return state[:, 0]


@compile_kernel
def _list_counters(draw_indices: Ints) -> tuple[Ints, Ints]:
    """Return the counter values of `draw_indices`, without adjacent repeats, and each draw's index in their output."""
    counters, positions, count = np.empty(len(draw_indices), np.int64), np.empty(len(draw_indices), np.int64), 0
    previous = -1
    for index, draw_index in enumerate(draw_indices):
        counter, offset = divmod(draw_index, _DRAWS_PER_BLOCK)
        count += counter != previous
        counters[count - 1] = previous = counter
        positions[index] = (count - 1) * _DRAWS_PER_BLOCK + offset
    return counters[:count], positions


@cache
def _get_zero_buffer(log2_size: int) -> memoryview:
    return memoryview(bytes(1 << log2_size))
