"""Images against the stock processor and the stock model in float64."""

import struct
import zlib
from io import BytesIO
from random import Random

import pytest
import transformers
from PIL import Image, ImageOps

from reprefix import Engine
from reprefix.engine import vision
from reprefix.engine.job import Failed, Job, Lease, Started
from reprefix.engine.pictures import FORMATS, Picture
from reprefix.engine.tiles import Tiler
from reprefix.errors import InvalidInputError, PromptTooLongError, UnsupportedError
from tests.engine.test_accuracy import PATHS, TOLERANCES
from tests.engine.tiny import (
    IMAGE,
    Rig,
    picture,
    prompt,
    save_adapter,
    save_vision_model,
    stock_adapted,
    stock_model,
)

CAT, DOG = picture(1), picture(2)
TILES = 4 * 3 + 1
ASK = (*prompt(10), IMAGE, *prompt(20, seed=1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


@pytest.fixture(scope="module")
def error(folder, processor):
    """Holds a job's tokens and logits against the stock processor's and the stock model's."""
    plain = stock_model(folder)

    def error(rig, ticket, stock=plain):
        images = [ImageOps.exif_transpose(Image.open(BytesIO(file))) for file in ticket.job.images]
        # Recent versions of Transformers lay an image on white. Earlier ones drop its transparency.
        images = [
            Image.alpha_composite(Image.new("RGBA", i.size, "white"), i.convert("RGBA")) for i in images
        ]
        for image in images:
            [spelling] = processor(images=[image], text="<image>")["input_ids"]
            assert "".join(map(chr, spelling)) in "".join(map(chr, ticket.job.tokens))
        inputs = processor(images=[images], text="<image>" * len(images), return_tensors="pt")
        return rig.error(ticket, stock, pixel_values=inputs["pixel_values"])

    return error


def show(rig, *images, tokens=ASK, **job):
    """The job's ticket, the tokens that were cached and the tiles that were encoded."""
    before = rig.core.stats().image_tiles_encoded
    ticket = rig.run(tokens, {"images": images, **job}, logit_bias={IMAGE: -100})
    return ticket, rig.cached(ticket), rig.core.stats().image_tiles_encoded - before


@pytest.mark.parametrize("path", PATHS, ids="-".join)
def test_the_same_image_hits_and_another_misses(folder, error, path, monkeypatch):
    monkeypatch.setattr(vision, "KEPT_BYTES", 0)
    rig = Rig(folder, device=path[0], dtype=path[1])
    cold, *counts = show(rig, CAT)
    assert counts == [0, TILES]
    assert show(rig, CAT, tokens=(*ASK[:-1], ASK[-1] ^ 1, 5))[1:] == (len(cold.job.tokens) - 1, 0)
    other, *counts = show(rig, DOG)
    assert other.job.tokens == cold.job.tokens and counts == [12, TILES]
    assert (rig.rows(other)[0] - rig.rows(cold)[0]).abs().max() > 0.5
    assert show(rig, CAT, picture(3), tokens=(*ASK, IMAGE, 9))[2] == TILES
    assert max(error(rig, ticket) for ticket in rig.events) < TOLERANCES[path]


def test_an_image_after_other_text_is_not_encoded_again_but_for_another_tenant(folder, error):
    rig = Rig(folder, dtype="float64")
    show(rig, CAT)
    ticket, *counts = show(rig, CAT, tokens=(ASK[0] ^ 1, *ASK))
    assert counts == [0, 0] and error(rig, ticket) < 1e-6
    assert show(rig, CAT, tenant="other")[1:] == show(rig, CAT, salt="other")[1:] == (0, TILES)


@pytest.mark.parametrize("step_tiles", [1, 5])
def test_steps_that_end_inside_tiles_with_samples_and_preemption(folder, error, monkeypatch, step_tiles):
    monkeypatch.setattr("reprefix.engine.backend.Backend.step_tokens", 37)
    rig = Rig(folder, pages=8, dtype="float64")
    rig.core.backend.step_tiles = step_tiles
    settings = {"max_tokens": 90, "n": 2, "logit_bias": {IMAGE: -100}, "repetition_penalty": 1.1}
    tickets = [rig.add(ASK, {"images": (image,)}, **settings) for image in (CAT, DOG)]
    rig.drain()
    assert rig.core.stats().preemptions and rig.core.stats().image_tiles_encoded == 2 * TILES
    assert max(error(rig, ticket) for ticket in tickets) < 1e-6


def test_shapes_formats_and_orientations(folder, error):
    rig = Rig(folder, dtype="float64")
    files = [picture(size=size) for size in ((1, 1), (3, 3), (1, 3), (3, 500), (900, 2), (33, 32), (31, 127))]
    files += [picture(mode=mode) for mode in ("1", "L", "LA", "P", "RGBA")]
    files += [picture(format=name) for name in ("JPEG", "WEBP", "GIF")] + [
        picture(format="JPEG", mode="CMYK")
    ]
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        files.append(picture(size=(90, 20), format=("JPEG", "PNG", "WEBP")[orientation % 3], exif=exif))
    for file in files:
        assert error(rig, show(rig, file)[0]) < 1e-6


@pytest.mark.parametrize("path", PATHS, ids="-".join)
def test_an_adapter_changes_the_encoder_too(folder, error, tmp_path, path):
    adapter = save_adapter(tmp_path, folder)
    rig = Rig(folder, adapters={"a": adapter}, device=path[0], dtype=path[1])
    base, _, _ = show(rig, CAT)
    adapted, *counts = show(rig, CAT, adapter="a")
    assert counts == [0, TILES]
    assert max(error(rig, base), error(rig, adapted, stock_adapted(folder, adapter))) < TOLERANCES[path]


def test_leases_count_an_images_tokens_and_outlast_a_restart(folder, error, tmp_path):
    rig = Rig(folder, dtype="float64", cache_dir=tmp_path)
    ticket, _, _ = show(rig, CAT, leases=(Lease(10, 60), Lease(11, 60)))
    [started] = [event for event in rig.events[ticket] if isinstance(event, Started)]
    assert [lease.tokens for lease in started.leased] == [10, started.prompt_tokens - 20]
    rig.core.flush()
    rig = Rig(folder, dtype="float64", cache_dir=tmp_path)
    ticket, *counts = show(rig, CAT)
    assert counts == [started.prompt_tokens - 20, 0] and error(rig, ticket) < 1e-6
    assert show(rig, DOG)[1:] == (12, TILES)


def test_an_images_ids_stay_as_version_1_stored_them(folder, monkeypatch):
    monkeypatch.setattr(Picture, "of", lambda number, file: Picture(number, file, 100, 70, 1))
    keys = Rig(folder).core.expand(Job(tokens=(IMAGE,), images=(b"file",))).keys
    assert (keys[2], keys[-2]) == (-217418909475258621, -1449354009348421081)


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + CAT[24:29]
    return CAT[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + CAT[33:]


@pytest.mark.parametrize(
    ("images", "kind", "reason"),
    [
        ((b"",), UnsupportedError, "image 1 is not a PNG, JPEG, WebP or GIF"),
        ((picture(format="BMP"),), UnsupportedError, "is not a PNG"),
        ((png_header(8001, 8000),), InvalidInputError, "8,001 by 8,000: an image may have 64,000,000 pixels"),
        ((png_header(1, 16385),), InvalidInputError, "16,384 on a side"),
        ((png_header(10_000, 10_000),), InvalidInputError, "64,000,000 pixels"),
        ((png_header(2**30, 2**30),), InvalidInputError, "64,000,000 pixels"),
        ((CAT,) * 20, PromptTooLongError, "the model's context"),
    ],
    ids=range(7),
)
def test_bad_images_are_refused_at_once(folder, images, kind, reason):
    with pytest.raises(kind, match=reason):
        Rig(folder).add((IMAGE,) * len(images), {"images": images})


@pytest.mark.filterwarnings("ignore:::PIL")
def test_mutated_files_give_tiles_or_our_errors(folder, trials=300):
    (exif := Image.Exif())[0x0112] = 6
    seeds = [picture(size=(40, 9), format=name, exif=exif) for name in FORMATS]
    tiler, random, refused = Tiler(folder, IMAGE, 16), Random(0), 0
    for _ in range(trials):
        file = bytearray(random.choice(seeds))
        for _ in range(random.randint(1, 3)):
            file[random.randrange(min(len(file), random.choice((100, 1000))))] = random.randrange(256)
        try:
            tiles = tiler.expand(Job(tokens=(IMAGE,), images=(bytes(file),))).tiles
            assert len(tiler.cut(tiles[0].picture)) == len(tiles)
        except InvalidInputError:
            refused += 1
    assert 0 < refused < trials


def test_images_need_a_vision_model_and_a_place_each(folder, tiny):
    with pytest.raises(UnsupportedError, match="takes no images"):
        Rig(tiny()).core.expand(Job(tokens=ASK, images=(CAT,)))
    with pytest.raises(InvalidInputError, match="1 image tokens for 2 images"):
        Rig(folder).core.expand(Job(tokens=ASK, images=(CAT, DOG)))


def test_a_cut_file_fails_its_own_job_alone(folder, error):
    rig = Rig(folder, dtype="float64")
    bad, good = (rig.add(ASK, {"images": (file,)}, logit_bias={IMAGE: -100}) for file in (DOG[:-200], CAT))
    rig.drain()
    [failed] = rig.events[bad]
    assert isinstance(failed, Failed) and "image 1 is damaged" in str(failed.error)
    assert error(rig, good) < 1e-6


def test_the_engine_takes_bytes_paths_and_pillow_images(folder, processor, tmp_path):
    def chat(image):
        return [
            {"role": "user", "content": [{"type": "text", "text": "See"}, {"type": "image", "image": image}]}
        ]

    (path := tmp_path / "cat.png").write_bytes(CAT)
    image, engine = Image.open(BytesIO(CAT)), Engine(folder, cache_memory="8MiB", dtype="float64")
    chats = [chat(form) for form in (CAT, path, str(path), image, image.copy())]
    results = engine.generate(chats, temperature=0, max_tokens=4, progress=False)
    [tokens] = processor.apply_chat_template(chat(image), add_generation_prompt=True, tokenize=True)
    assert {result.prompt_tokens for result in results} == {len(tokens)}
    assert len({tuple(result.completions[0].tokens) for result in results}) == 1
    assert engine.stats().image_tiles_encoded <= 2 * TILES
    with pytest.raises(InvalidInputError, match="cannot read the image"):
        engine.generate([chat("http://127.0.0.1:1/cat.png")])
