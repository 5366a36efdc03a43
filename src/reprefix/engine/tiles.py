"""How Idefics3 models, such as SmolVLM, cut an image into tiles and spell it in a prompt.

In the cache's keys, each of a tile's tokens is a negative id that is drawn from a hash of the image's file.
So the prefix tree and the disk tell images apart with no knowledge of them.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from hashlib import shake_256
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer

from reprefix.engine.job import Job
from reprefix.engine.pictures import Picture
from reprefix.errors import InvalidInputError, ModelError

_EDGE, _BODY, _OVERVIEW = "<fake_token_around_image>", "<image>", "<global-img>"


@dataclass(frozen=True, slots=True)
class Tile:
    picture: Picture
    index: int  # among the picture's tiles
    start: int  # the positions of its tokens in the prompt
    end: int


@dataclass(frozen=True, slots=True)
class Prompt:
    job: Job  # with the tokens that the model sees, and its leases counted in those
    keys: tuple[int, ...]  # the tokens as the cache knows them
    tiles: tuple[Tile, ...] = ()


class Tiler:
    """Any thread may call it."""

    def __init__(self, folder: Path, placeholder: int, tile_tokens: int) -> None:
        try:
            self._processor: Any = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read the image processor's settings in {folder}: {error}") from error
        if not self._processor.do_resize:
            raise ModelError(f"cannot run the model in {folder}: it does not resize images (do_resize)")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if self._tokenizer.token_to_id(_BODY) != placeholder:
            raise ModelError(f"cannot run the model in {folder}: its image_token_id is not that of {_BODY}")
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._placeholder, self._tile_tokens = placeholder, tile_tokens
        self._spell = cache(self._spell_grid)

    def expand(self, job: Job) -> Prompt:
        """Put each image's tokens in the place of its placeholder."""
        places = [place for place, token in enumerate(job.tokens) if token == self._placeholder]
        if len(places) != len(job.images):
            raise InvalidInputError(f"the prompt has {len(places)} image tokens for {len(job.images)} images")
        tokens: list[int] = []
        tiles: list[Tile] = []
        gained = [0]  # tokens, by the number of images passed
        for number, (place, file) in enumerate(zip(places, job.images, strict=True), 1):
            picture = Picture.of(number, file)
            spelling, starts = self._spell(*self._grid(picture))
            tokens += job.tokens[len(tokens) - gained[-1] : place]
            for index, start in enumerate(len(tokens) + start for start in starts):
                tiles.append(Tile(picture, index, start, start + self._tile_tokens))
            tokens += spelling
            gained.append(gained[-1] + len(spelling) - 1)
        tokens += job.tokens[len(tokens) - gained[-1] :]
        leases = [replace(it, tokens=it.tokens + gained[bisect_left(places, it.tokens)]) for it in job.leases]
        return Prompt(
            replace(job, tokens=tuple(tokens), leases=tuple(leases)), _keys(tokens, tiles), tuple(tiles)
        )

    def cut(self, picture: Picture) -> Any:
        """The picture's tiles, as an array of [tile, colour, y, x]."""
        output = self._processor([[picture.decode()]], do_pad=False, return_row_col_info=True)
        if (output["rows"][0][0], output["cols"][0][0]) != self._grid(picture):
            raise ModelError(f"the model's image processor cut image {picture.number} unlike it had said")
        return output["pixel_values"][0]

    def _grid(self, picture: Picture) -> tuple[int, int]:
        _, rows, columns = self._processor.get_number_of_image_patches(picture.height, picture.width, {})
        return rows, columns

    def _spell_grid(self, rows: int, columns: int) -> tuple[list[int], list[int]]:
        """The tokens of a grid of tiles and then of the whole image in small, and where each tile starts."""
        body = _BODY * self._tile_tokens
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{body}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "\n".join([*(["".join(lines)] if lines else []), f"{_EDGE}{_OVERVIEW}{body}{_EDGE}"])
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        places = [place for place, token in enumerate(tokens) if token == self._placeholder]
        return tokens, places[:: self._tile_tokens]


def _keys(tokens: list[int], tiles: list[Tile]) -> tuple[int, ...]:
    """Changing these ids orphans what users have stored."""
    keys = list(tokens)
    for tile in tiles:
        if not tile.index:
            content = shake_256(tile.picture.file)
        state = content.copy()
        state.update(tile.index.to_bytes(8, "little"))
        drawn = np.frombuffer(state.digest(8 * (tile.end - tile.start)), "<u8")
        keys[tile.start : tile.end] = (-1 - (drawn >> 2).astype(np.int64)).tolist()
    return tuple(keys)
