"""A model of random weights with the shape of Llama 3.1 8B, and a vocabulary of as many made-up tokens."""

from itertools import chain, islice, product
from pathlib import Path
from string import ascii_letters

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "bos_token_id": None,
    "eos_token_id": 128255,
}


def save_model(folder: Path, config) -> None:
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)


def save_tokenizer(folder: Path, size: int) -> None:
    pieces = chain(
        sorted(pre_tokenizers.ByteLevel.alphabet()), map("".join, product(ascii_letters, repeat=3))
    )
    vocabulary = {piece: token for token, piece in enumerate(islice(pieces, size - 1))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
