"""llama.cpp as a peer: its bare decode call, at whichever flash-attention setting is faster."""

import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cflow.errors import require
from cflow.measure.peers.rivals import serve
from cflow.measure.ratios import take_turns
from cflow.measure.workload import Workload
from cflow.quants.formats import Floats

# What the CPU has, in LLVM's words -> what llama.cpp has to report that it was built with
_VECTOR_FLAGS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "neon": "NEON",
    "dotprod": "DOTPROD",
}


def check_build(system_info: str, cpu_features: frozenset[str]) -> None:
    missing = [
        flag
        for feature, flag in _VECTOR_FLAGS.items()
        if feature in cpu_features and f" {flag} = 1" not in f" {system_info}"
    ]
    require(
        not missing,
        f"This llama.cpp was built without {', '.join(missing)}, which this CPU has, so beating it "
        "would mean nothing. Build it here: pip install --force-reinstall --no-cache-dir "
        "--no-binary llama-cpp-python llama-cpp-python",
    )


def quantise_file(source: Path, target: Path, mix: str, *, keep_split: bool = False) -> None:
    """What llama-quantize does. `mix` is a name such as "Q4_K_M". With `keep_split`, each shard of
    the source gives a shard, and llama.cpp adds the numbers and ".gguf" to `target`."""
    import llama_cpp as api

    api.llama_backend_init()
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{mix}")
    settings.allow_requantize, settings.keep_split = True, keep_split
    failed = api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    require(not failed, f"llama.cpp could not quantise {source} to {mix}.")


class Llama:
    """One context of a loaded model."""

    def __init__(
        self, model: Any, context: int, threads: int, *, flash: bool, f32_cache: bool
    ) -> None:
        import llama_cpp as api

        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        settings.type_k = settings.type_v = api.GGML_TYPE_F32 if f32_cache else api.GGML_TYPE_F16
        settings.offload_kqv = settings.op_offload = False
        self.api = api
        self.context = api.llama_init_from_model(model, settings)
        require(self.context, "llama.cpp could not make a context for this model.")
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    @staticmethod
    def load(path: str) -> Any:
        import llama_cpp as api

        api.llama_backend_init()
        settings = api.llama_model_default_params()
        settings.n_gpu_layers = 0
        model = api.llama_model_load_from_file(path.encode(), settings)
        require(model, "llama.cpp could not load this model.")
        return model

    def feed(self, runs: list[list[int]], position: int) -> float:
        """Forget all from `position` on, then decode each run of ids. Returns the seconds taken."""
        api = self.api
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, position, -1)
        arrays = [(api.llama_token * len(run))(*run) for run in runs]
        batches = [api.llama_batch_get_one(array, len(array)) for array in arrays]
        started = time.perf_counter()
        failed = any(api.llama_decode(self.context, batch) for batch in batches)
        seconds = time.perf_counter() - started
        require(not failed, "llama.cpp failed to decode.")
        return seconds

    def logits(self) -> Floats:
        return np.ctypeslib.as_array(
            self.api.llama_get_logits_ith(self.context, -1), (self.vocab_size,)
        ).copy()


def setup(job: dict[str, Any], work: Workload) -> tuple[dict[str, Any], Callable[[], float]]:
    import llama_cpp as api

    from cflow.host.cpu import cpu_features

    system_info = api.llama_print_system_info().decode()
    check_build(system_info, cpu_features())
    model = Llama.load(job["path"])
    peers = [
        Llama(model, work.context, job["threads"], flash=flash, f32_cache=job["quant"] == "f32")
        for flash in (False, True)
    ]
    ids = work.ids(peers[0].vocab_size)
    runs = [ids[work.depth :]] if work.prefill else [[token] for token in ids[work.depth :]]

    def runner(peer: Llama) -> Callable[[], float]:
        if work.depth:
            peer.feed([ids[: work.depth]], 0)
        return lambda: work.tokens / peer.feed(runs, work.depth)

    runners = [runner(peer) for peer in peers]
    speeds = [statistics.median(speeds) for speeds in take_turns(runners, 3)]
    flash = speeds[1] > speeds[0]
    api.llama_free(peers[not flash].context)
    about = {
        "version": f"llama-cpp-python {api.__version__}",
        "settings": f"flash attention {'on' if flash else 'off'}; {system_info.strip(' |')}",
        "logits": peers[flash].logits()[:4096].tolist(),
    }
    return about, runners[flash]


if __name__ == "__main__":
    serve(setup)
