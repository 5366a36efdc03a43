"""Tiny models with random weights, and a way to hold the engine's logits against the stock forward pass."""

import time
from collections import defaultdict
from io import BytesIO
from random import Random

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from reprefix.chat.sampling import Sampling
from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.core import Core
from reprefix.engine.job import Job, Started, Token
from reprefix.engine.network import Shape
from reprefix.engine.options import EngineOptions

END, IMAGE, VOCABULARY = 256, 257, 261
_VISION_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
SMALLEST = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2048,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 70},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {},
    "gemma3_text": {
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 48,
        "final_logit_softcapping": 5.0,
    },
    "phi3": {"sliding_window": 100},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
}


def save_model(folder, family, seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | overrides)
    return _save(folder, transformers.AutoModelForCausalLM.from_config(config))


def save_vision_model(folder):
    """An Idefics3 model. An image takes up to 4 by 4 tiles and one more, of 16 tokens each."""
    torch.manual_seed(0)
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    specials = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid]
    text = {"model_type": "llama", "vocab_size": END + 1 + len(specials), "max_position_embeddings": 4096}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=_COMMON | text,
        vision_config=sizes | {"image_size": 32, "patch_size": 4, "initializer_range": 0.1},
        image_token_id=IMAGE,
        pad_token_id=END,
        scale_factor=2,
    )
    _save(folder, transformers.Idefics3ForConditionalGeneration(config), specials)
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
        ),
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")),
        image_seq_len=16,
        chat_template=_VISION_TEMPLATE,
    ).save_pretrained(folder)
    return folder


def save_adapter(folder, model_folder, seed=0, **settings):
    """A PEFT adapter with random weights, by default on every linear layer but the head."""
    import peft

    model = stock_model(model_folder, torch.float32)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    config = peft.LoraConfig(**defaults | {"fan_in_fan_out": model.config.model_type == "gpt2"} | settings)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.5 * parameter.shape[-1] ** -0.5 if "lora_A" in name else 0.1)
    model.save_pretrained(folder, save_embedding_layers="lm_head" in settings.get("target_modules", ()))
    return folder


def picture(seed=0, size=(100, 70), format="PNG", mode="RGB", **options):
    """An image file of smooth random colours."""
    image, file = Image.frombytes("RGBA", (6, 6), Random(seed).randbytes(144)), BytesIO()
    image.resize(size).convert(mode).save(file, format, **options)
    return file.getvalue()


def _save(folder, model, specials=()):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start out as zeros and ones, which would hide mistakes
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(torch.bfloat16).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<|end|>", *specials])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prompt(length, seed=0):
    random = Random(seed)
    return tuple(random.randrange(END) for _ in range(length))


class Rig:
    """Runs jobs on a core and keeps each one's events. Free pages are filled with NaN before every step."""

    def __init__(self, folder, pages=32, clock=time.time, **options):
        self.core = Core(
            EngineOptions(str(folder), **{"cache_memory": pages * _page_bytes(folder, options)} | options),
            clock,
        )
        self.events = defaultdict(list)
        self.logits = {}  # by the adapter and the tokens that they follow
        self._spy()

    def add(self, tokens, job=None, **sampling):
        settings = Sampling(**{"max_tokens": 3, "temperature": 0, "ignore_eos": True} | sampling)
        ticket = self.core.check_in(
            Job(tokens=tuple(tokens), sampling=settings, **job or {}),
            lambda event: self.events[ticket].append(event),
        )
        self.core.add(ticket)
        return ticket

    @torch.inference_mode()
    def step(self):
        cache = self.core.cache
        free = [page for page in range(cache.pool.total) if not cache.pool.is_held(page)]
        for page in free if cache.lower else ():
            cache.lower.reclaim(page)
        self.core.backend.kv[free] = torch.nan
        self.core.step()
        self.core.scheduler.check()

    def drain(self):
        while self.core.busy:
            self.step()

    def run(self, tokens, job=None, **sampling):
        ticket = self.add(tokens, job, **sampling)
        self.drain()
        return ticket

    def cached(self, ticket):
        [started] = [event for event in self.events[ticket] if isinstance(event, Started)]
        return started.cached_tokens

    def output(self, ticket, sample=0):
        return [
            event.token
            for event in self.events[ticket]
            if isinstance(event, Token) and event.sample == sample
        ]

    def rows(self, ticket):
        """The logits that each of a job's output tokens was last chosen from."""
        job, tokens = ticket.job, (*ticket.prompt.keys, *self.output(ticket))
        ends = range(len(job.tokens), len(tokens))
        return torch.stack([self.logits[job.adapter, tokens[:end]] for end in ends])

    def error(self, ticket, stock, **inputs):
        """The largest difference from the stock model's logits, as a share of their standard deviation."""
        output = self.output(ticket)
        with torch.no_grad():
            logits = stock(torch.tensor([[*ticket.job.tokens, *output[:-1]]]), **inputs).logits
        expected = logits[0, -len(output) :]
        return ((self.rows(ticket) - expected).abs().max() / expected.std()).item()

    def _spy(self):
        sample = self.core._sample

        def record(requests, logits):
            for request, row in zip(requests, logits, strict=True):
                key = request.namespace.adapter, tuple(request.tokens)
                self.logits[key] = row.to("cpu", torch.float64, copy=True)
            sample(requests, logits)

        self.core._sample = record


def _page_bytes(folder, options):
    shape = Shape.of(transformers.AutoConfig.from_pretrained(folder))
    itemsize = {"float64": 8, "float32": 4}.get(options.get("dtype"), 2)
    return shape.layers * shape.kv_heads * 2 * PAGE_TOKENS * shape.head_size * itemsize


def stock_model(folder, dtype=torch.float64):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").eval()


def stock_adapted(folder, adapter, dtype=torch.float64):
    import peft

    return peft.PeftModel.from_pretrained(stock_model(folder, dtype), adapter).eval()
