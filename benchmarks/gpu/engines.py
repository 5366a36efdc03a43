"""Each engine runs on a thread, behind `submit(prompt, count) -> request` and `wait() -> request, reply`."""

import gc
from contextlib import closing, contextmanager
from queue import SimpleQueue

import torch
import transformers
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from reprefix.chat.sampling import Sampling
from reprefix.engine.job import Failed, Finished, Job, Token
from reprefix.engine.options import EngineOptions
from reprefix.engine.worker import Worker

CACHE_TOKENS, TOKEN_BYTES = 1 << 17, 1 << 17
_PATIENCE_S = 300
_SHARING = {"block_size": 32, "max_batch_tokens": 2048, "max_requests_per_batch": 64}
_GRAPHS = _SHARING | {"use_cuda_graph": True, "q_padding_interval_size": 16, "kv_padding_interval_size": 2048}
_COMPILED = {"varlen_compile_config": transformers.CompileConfig(mode="default", dynamic=True)}
PEER_SETTINGS = {
    "sdpa": _SHARING,
    "flash": _GRAPHS,
    "flash-compiled": _GRAPHS | _COMPILED,
    "flash-compiled-unpadded": _GRAPHS | _COMPILED | {"q_padding_interval_size": 1},
}


class _Ours:
    def __init__(self, worker, grammar=None, **sampling):
        self._worker, self._grammar, self._sampling = worker, grammar, {"temperature": 0} | sampling
        self._done = SimpleQueue()

    def sampling(self, **settings):
        """The same engine, choosing its tokens another way."""
        return _Ours(self._worker, **settings)

    def submit(self, prompt, count):
        request, reply = object(), []

        def listen(event):
            if isinstance(event, Token):
                reply.append(event.token)
            elif isinstance(event, Finished | Failed):
                self._done.put((request, reply))

        sampling = Sampling(max_tokens=count, ignore_eos=True, **self._sampling)
        self._worker.submit(Job(tokens=tuple(prompt), sampling=sampling, grammar=self._grammar), listen)
        return request

    def wait(self):
        return self._done.get(timeout=_PATIENCE_S)


class _Peer:
    def __init__(self, manager):
        self._manager = manager

    def submit(self, prompt, count):
        return self._manager.add_request(prompt, max_new_tokens=count)

    def wait(self):
        result = self._manager.get_result(timeout=_PATIENCE_S)
        if result is None or result.error:
            raise RuntimeError(f"Transformers gave no reply: {result and result.error}")
        return result.request_id, result.generated_tokens


@contextmanager
def ours(folder):
    _free_memory()
    with closing(Worker(EngineOptions(folder, cache_memory=CACHE_TOKENS * TOKEN_BYTES))) as worker:
        yield (engine := _Ours(worker))
    vars(engine).clear()  # the caller's name for it would keep the card's memory


@contextmanager
def peer(folder, name, device="cuda"):
    _free_memory()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    if name == "sdpa":
        model.set_attn_implementation("paged|sdpa")
    elif not (is_flash_attn_2_available() or is_flash_attn_3_available()):  # else it picks one itself
        transformers.AttentionInterface.register("paged|torch_flash", _torch_flash)
        model.config._attn_implementation = "paged|torch_flash"
    settings = PEER_SETTINGS[name]
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=CACHE_TOKENS // settings["block_size"], **settings),
    )
    manager.start()
    try:
        yield (engine := _Peer(manager))
    finally:
        manager.stop(hard_stop=True)
    vars(engine).clear()


@torch.compiler.disable
def _torch_flash(module, query, key, value, mask, *, cache, read_index, write_index, **batch):
    """Transformers' FlashAttention path, with the FlashAttention 2 that PyTorch ships."""
    key, value = cache.update(key, value, module.layer_idx, read_index, write_index)
    lengths = (batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k"))
    attended, *_ = torch.ops.aten._flash_attention_forward(
        query[0].transpose(0, 1), key, value, *lengths, 0.0, True, False, scale=module.scaling
    )
    return attended, None


def _free_memory():
    gc.collect()
    torch.cuda.empty_cache()
