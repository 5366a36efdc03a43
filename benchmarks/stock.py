"""Real models against PEFT and stock Transformers in float32, cold and after a hit, with the time each takes.

python -m benchmarks.stock adapters|images [--dtype DTYPE]
"""

import time
from io import BytesIO
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import click
import torch
import transformers
from PIL import Image, ImageDraw

from reprefix import Engine
from tests.engine.tiny import save_adapter, stock_adapted, stock_model

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_HEADER = "| Request | Seconds | Cached | Tiles encoded | Same greedy tokens | Largest logprob error |"


def compare(label: str, engine: Engine, chat: list, stock: torch.nn.Module, inputs: dict, **options) -> None:
    """The stock model reads our reply, and is asked for the logprobs of our five likeliest at each token."""
    tiles, start = engine.stats().image_tiles_encoded, time.perf_counter()
    [result] = engine.generate([chat], temperature=0, max_tokens=16, logprobs=5, progress=False, **options)
    seconds, [reply] = time.perf_counter() - start, result.completions
    prompt = inputs["input_ids"][0].tolist()
    assert len(prompt) == result.prompt_tokens
    with torch.no_grad():
        tokens = torch.tensor([prompt + reply.tokens[:-1]])
        logits = stock(tokens, **{k: v for k, v in inputs.items() if k == "pixel_values"}).logits
    rows = logits[0, len(prompt) - 1 :].log_softmax(-1)
    pairs = zip(rows, reply.alternatives, strict=True)
    error = max(abs(row[it.token].item() - it.logprob) for row, top in pairs for it in top)
    same = (rows.argmax(-1) == torch.tensor(reply.tokens)).sum().item()
    click.echo(
        f"| {label} | {seconds:.2f} | {result.cached_tokens} of {len(prompt)} "
        f"| {engine.stats().image_tiles_encoded - tiles} | {same} of {len(rows)} | {error:.2g} |"
    )


def drawing(word: str, colour: str) -> bytes:
    image, file = Image.new("RGB", (1200, 500), "white"), BytesIO()
    ImageDraw.Draw(image).text((100, 100), word, colour, font_size=240)
    image.save(file, "JPEG")
    return file.getvalue()


@click.group(help=__doc__)
def main() -> None:
    click.echo(f"{_HEADER}\n{'|---' * 6}|")


@main.command()
@click.option("--dtype", default="auto")
def adapters(dtype: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    with TemporaryDirectory() as folder:
        adapter = save_adapter(Path(folder), TEXT_MODEL, r=16, lora_alpha=16)
        engine = Engine(TEXT_MODEL, dtype=dtype, adapters={"tuned": adapter})
        stocks = {None: stock_model(TEXT_MODEL, torch.float32)}
        stocks["tuned"] = stock_adapted(TEXT_MODEL, adapter, torch.float32)
    for name, stock in stocks.items():
        for label, question in (("cold", "What does it test?"), ("hit", "When is it compiled?")):
            chat = [{"role": "system", "content": topics["assert"]}, {"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            compare(f"{name or 'base'}, {label}", engine, chat, stock, inputs, adapter=name)


@main.command()
@click.option("--dtype", default="auto")
def images(dtype: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL, backend="pil")
    engine, stock = Engine(VISION_MODEL, dtype=dtype), stock_model(VISION_MODEL, torch.float32)
    first, other = drawing("HARBOR", "navy"), drawing("MEADOW", "green")
    for label, file, question in (
        ("cold", first, "What does it say?"),
        ("same image", first, "Which colour is the text?"),
        ("other image", other, "What does it say?"),
    ):
        content = [{"type": "image", "image": file}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(BytesIO(file))], return_tensors="pt")
        compare(label, engine, chat, stock, inputs)


if __name__ == "__main__":
    main()
